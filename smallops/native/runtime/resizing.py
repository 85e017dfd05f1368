"""Fills in a plan that serves many sizes for one of them."""

from smallops.compiler.primitives import out_of_line, scalar_loops
from smallops.native.abi.plan import PackedPlan, Words


@out_of_line
@scalar_loops
def resize(plan: PackedPlan, size: int, is_under_way: int) -> bool:
    """Fill in a plan for a size. Return False if it does not serve that, or another call runs it at another size."""
    column = size - plan.least_size
    if not (0 <= column < plan.size_count and plan.serves[column]):
        return False
    if column != plan.column and plan.users == is_under_way:
        words = Words(plan.address).items
        values = plan.table + column * plan.row_count
        for blank in range(plan.blank_count):
            words[plan.blanks[2 * blank]] = values[plan.blanks[2 * blank + 1]]
        plan.column = column
    return column == plan.column
