"""nvFuser's `FusionDefinition`: calls are recorded, and translated once the sizes are known."""

# Importing a module of translations enters them in the table.
from refuse.frontends.nvfuser import elementwise, movement, random, reductions  # noqa: F401
