"""Pay the members of a federation of boosted trees, which has no weights to record.

    python examples/boosted_trees.py census.csv --label rich --member employer

The table has a row for each example, a column of class labels, and a column that says whose row it is.
"""

import argparse

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

import fedworth

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("csv")
parser.add_argument("--label", required=True, help="the column to predict")
parser.add_argument("--member", required=True, help="the column that names each row's owner")
parser.add_argument("--out", help="save the result here, for `fedworth report`")
options = parser.parse_args()

table = pd.read_csv(options.csv, dtype={options.member: str}).dropna(subset=[options.label, options.member])
features = table.columns.drop([options.label, options.member])
table = table.astype(dict.fromkeys(table[features].select_dtypes(exclude="number"), "category"))
train, test = train_test_split(table, test_size=0.25, random_state=0)
classes = sorted(table[options.label].unique())


def predictions(rows):
    """The test rows' probabilities, with 0 for a class that `rows` lack."""
    if len(seen := rows[options.label].unique()) == 1:
        found = pd.DataFrame(1.0, range(len(test)), seen)
    else:
        model = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=0)
        model.fit(rows[features], rows[options.label])
        found = pd.DataFrame(model.predict_proba(test[features]), columns=model.classes_)
    return found.reindex(columns=classes, fill_value=0.0)


members = dict(iter(train.groupby(options.member)))
alone = {member: predictions(rows) for member, rows in members.items()}
together = predictions(train)  # stands for the model that the federation trained
sizes = {member: len(rows) for member, rows in members.items()}

result = fedworth.value_predictions(alone, together, test[options.label], weights=sizes, metric="auroc")
print(f"{'Member':<20}{'Rows':>8}{'Alone':>8}{'Amount':>11}")
for member, amount in fedworth.pay(result, "10000.00").amounts.items():
    print(f"{member:<20}{sizes[member]:>8,}{result.alone[member]:>8.3f}{amount:>11,}")
if options.out:
    result.save(options.out)
