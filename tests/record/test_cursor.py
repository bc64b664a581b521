from gradgrad._record.cursor import Cursor, forget_trails
from gradgrad._record.recording import Slot

SIN, ADD = object(), object()


def walk(cursor, *ways):
    """Note a call for each `(op, *places of its arguments)`. The one input is at place 0."""
    cursor.restart()
    slots = [Slot(None, (), (), None)]
    for op, *places in ways:
        slots.append(Slot(op, [slots[place] for place in places], (), None))
        cursor.add(slots[-1])
    return slots


def test_an_answer_is_given_again_for_the_slots_of_an_equal_trail():
    forget_trails()
    cursor = Cursor()
    first = walk(cursor, (SIN, 0), (ADD, 1, 0))
    assert cursor.recall("q", first[2:], lambda: ([first[:2]], "rest")) == ([first[:2]], "rest")
    second = walk(cursor, (SIN, 0), (ADD, 1, 0))
    assert cursor.recall("q", second[2:], None) == ([second[:2]], "rest")


def test_other_arguments_or_another_question_get_an_answer_of_their_own():
    forget_trails()
    cursor = Cursor()
    slots = walk(cursor, (SIN, 0), (ADD, 1, 0))
    cursor.recall("q", slots[2:], lambda: ([], "first"))
    assert cursor.recall("q", slots[1:2], lambda: ([], "about another"))[1] == "about another"
    slots = walk(cursor, (SIN, 0), (ADD, 1, 1))
    assert cursor.recall("q", slots[2:], lambda: ([], "second"))[1] == "second"


def test_a_result_from_before_the_trail_is_carried_and_never_remembered():
    forget_trails()
    cursor = Cursor()
    old = walk(cursor, (SIN, 0), (SIN, 1))
    cursor.restart()
    cursor.add(new := Slot(SIN, [old[2]], (), None))
    assert cursor.carried == [old[2]]
    cursor.recall("q", [new], lambda: ([[old[1]]], "first"))
    assert cursor.recall("q", [new], lambda: ([], "again"))[1] == "again"
