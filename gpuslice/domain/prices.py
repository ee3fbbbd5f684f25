"""What an hour of a whole card costs, by model."""

from collections.abc import Mapping

from gpuslice.domain.demand import names_model
from gpuslice.domain.errors import UserError


def price_of(model: str, prices: Mapping[str, float]) -> float:
    """The closest name wins: A100-80GB before A100. The other models' price is under ""."""
    fitting = [name for name in prices if name and names_model([name], model)]
    closest = [name for name in fitting if all(names_model([it], name) for it in fitting)]
    if fitting and len({prices[name] for name in closest}) != 1:
        raise UserError(
            f"the prices for {' and '.join(fitting)} fit {model}; give its whole name a price"
        )
    if not (fitting or "" in prices):
        raise UserError(
            f"{model or 'a card'} has no price; add one, or a bare --price for all other models"
        )
    return prices[closest[0] if closest else ""]
