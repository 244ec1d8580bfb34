import pytest

from jhmm.extras import require


def test_a_missing_extra_gives_the_command_that_installs_it():
    with pytest.raises(ImportError, match=r'needs absent_package: run pip install "\.\[plot\]"'):
        require("absent_package.part", "plot")
