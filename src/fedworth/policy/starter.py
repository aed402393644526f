"""A commented policy to start from."""

import json
from collections.abc import Sequence

_STARTER = """\
# How this federation values and pays its members. Agree it before training.
# `fedworth policy FILE --check` prints its hash, which the recorder can store in the run.

# For the top of each statement.
# consortium = "Our Federation"
# contact = "payments@example.org"

# How members are valued. A term that is left out means its default,
# except that a missing metric or test set is the operator's choice.
game = "auto"         # replay where the run allows it, and blend otherwise
estimator = "auto"    # exact where that is cheap, and sampled otherwise
metric = "accuracy"   # or auroc, log-loss, dice, r2 and others: see `fedworth value --help`
baseline = "auto"     # the gain counts from the better of the initial model and a constant guess
seed = 0
{test_set}
{names}
# How a pot is split.
{currency}
# decimals = 2        # of the minor unit; without this, the currency's own
equal_part = "0%"     # this much of the pot is shared equally, and the rest by value
floor = "0%"          # the least a member gets: a part of the pot, or an amount such as "500.00"
cap = "100%"          # the most a member gets
negative = "zero"     # a negative value: counts as zero, or "shift" all values up, or "refuse" to pay

# No payout if sampling noise could move more of the pot than this.
max_noise = "5%"

# If a member who shows no training of its own would be paid: "refuse", "exclude" or "pay".
no_training = "refuse"

# If a member handed in its solo run after it had seen a global model: "refuse" to pay, or "accept" it.
late_solo = "refuse"

# Who is paid for each client id. Ids with one payee count as one player. Others are their own payee.
[roster]
# "site-1" = "North Hospital"
# "site-2" = "North Hospital"

# Decisions on single members, usually taken after a warning sign: "pay" or "exclude".
[rulings]
# "site-3" = "exclude"
"""


def starter(test_set: str | None = None, currency: str | None = None, **names: Sequence[str] | None) -> str:
    return _STARTER.format(
        test_set=f'test_set = "{test_set}"'
        if test_set
        else '# test_set = "..."    # the hash that `fedworth policy --test ...` writes here',
        names="".join(
            f"{term} = {json.dumps(list(given), ensure_ascii=False)}  # in the model's order\n"
            for term, given in names.items()
            if given
        ),
        currency=f'currency = "{currency}"' if currency else '# currency = "EUR"',
    )
