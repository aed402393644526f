"""Sites that score their owner's coalitions far more kindly than the other sites do."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedworth.clients import as_read
from fedworth.results import Result, Sign

_TIMES = 2  # the usual disagreement between the other sites
_LEAST = 0.05  # of an equal share, that the favour must bring


def favouring_sites(result: Result, rows: Mapping[str, float]) -> Iterator[Sign]:
    """`rows` are each site's test rows. A site belongs to the client of the same name.

    An honest site's test data resembles its training data, so it favours its owner too. How far that
    goes in this federation shows in how much the other sites disagree with each other.
    """
    gain, sites = result.everyone - result.nobody, list(rows)
    if len(sites) < 3 or gain <= 0:
        return
    places = {member.client: place for place, member in enumerate(result.members)}
    owners = {as_read(entry.client): entry for entry in result.attendance}
    owned = np.array([places[owners[as_read(s)].member] if as_read(s) in owners else -1 for s in sites])
    shares = np.array([rows[site] for site in sites]) / sum(rows.values())
    # [members, sites]: how far above the average member each site alone would value each one.
    views = np.array([[member.by_site[site] for site in sites] for member in result.members]) / shares
    views -= views.mean(axis=0)

    for column, place in enumerate(owned):
        if place < 0 or (others := owned != place).sum() < 2:
            continue
        theirs, weights = views[:, others], shares[others]
        total = theirs @ weights
        # Where a site's data is unlike the others', they mark its owner down as it marks its owner up.
        favour = views[place, column] - abs(total[place]) / weights.sum()
        if (brought := favour * shares[column] / gain) < _LEAST / len(places):
            continue
        # Each other site against the rest of them, on the member that they differ most about.
        rest = (total[:, None] - theirs * weights) / (weights.sum() - weights)
        luck = np.sqrt(weights / shares[column])  # a site with fewer rows strays further
        if favour > _TIMES * np.median(luck * abs(theirs - rest).max(axis=0)):
            evidence = (
                "scored the groups that it is in far more kindly than the other sites did, which adds about "
                f"{brought:.0%} of the whole gain to its value. Its test data may also just be unlike theirs."
            )
            yield Sign(client=owners[as_read(sites[column])].client, kind="site-bias", evidence=evidence)
