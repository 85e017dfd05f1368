from smallops.observer import tape


def test_a_copy_of_a_small_integer_is_a_new_object_and_changes_no_other():
    numbers = range(-10, 3000)
    copies = list(map(tape._copy_of, numbers))
    assert list(map(str, copies)) == list(map(str, numbers))
    assert len(set(map(id, copies)) | set(map(id, kept := list(numbers)))) == 2 * len(kept)
    assert sum(numbers) == 4_498_445
