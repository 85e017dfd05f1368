"""Gives a plan that serves many sizes its words for one of them."""

from typing import Annotated

from smallops.compiler.primitives import out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Pointer, Struct
from smallops.native.abi.plan import PackedPlan


class Words(Struct):
    items: Annotated[Pointer[int], Inline(1)]


@out_of_line
@scalar_loops
def resize(plan: PackedPlan, size: int, is_under_way: int) -> bool:
    """Return False if it does not serve the size, or if a call other than this is running it at another."""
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
