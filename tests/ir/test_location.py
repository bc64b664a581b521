import inspect

import torch

from gradgrad._ir.location import is_user_file, user_location


def test_names_the_calling_line():
    assert user_location() == (__file__, inspect.currentframe().f_lineno)


def test_libraries_are_not_the_user():
    assert not is_user_file(torch.nn.modules.linear.__file__)
    assert not is_user_file(inspect.__file__)
    assert not is_user_file(inspect.getfile(user_location))
