"""A small basis for many models."""

from torch import Tensor


def factorise(
    coefficients: Tensor, coordinates: Tensor, tolerance: float, most: int
) -> tuple[Tensor, Tensor] | None:
    """`mixing` [models, rank] and `basis` [rank, rows] whose product stands in for `coefficients`.

    Measured through `coordinates`, no model is further off than `tolerance` times its own length.
    This is Gram–Schmidt, taking next the model that is furthest off. None if the rank would pass `most`.
    """
    points = coefficients @ coordinates
    squared_lengths = points.square().sum(1)
    missing = squared_lengths.clone()
    most = min(most, *points.shape)
    mixing = points.new_zeros(most, len(points))
    directions = points.new_zeros(most, points.shape[1])
    basis = points.new_zeros(most, coefficients.shape[1])
    for rank in range(most + 1):
        relative = (missing / squared_lengths).nan_to_num(0)
        worst = relative.argmax()
        if relative[worst] <= tolerance**2:
            return mixing[:rank].T.contiguous(), basis[:rank]
        if rank < most:
            known = mixing[:rank, worst]
            residual = points[worst] - known @ directions[:rank]
            directions[rank] = residual / residual.norm()
            basis[rank] = (coefficients[worst] - known @ basis[:rank]) / residual.norm()
            # The second term undoes what rounding leaves of the earlier directions.
            mixing[rank] = points @ directions[rank] - (directions[:rank] @ directions[rank]) @ mixing[:rank]
            missing -= mixing[rank].square()
    return None
