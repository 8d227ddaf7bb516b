"""The checks for attributes that RLlib's objects lack, or that are newer than the package."""

import pytest
import ray
from ray.rllib.policy.torch_mixins import KLCoeffMixin
from record_attributes import format_record

from rllib_restore_fix.compat.known_attributes import RECORD_FILE
from rllib_restore_fix.compat.requirements import iter_missing_attributes

pytestmark = pytest.mark.any_ray


def test_only_an_object_that_lacks_a_required_attribute_is_reported():
    complete = KLCoeffMixin({"kl_coeff": 0.2, "kl_target": 0.01})
    assert list(iter_missing_attributes([complete])) == []
    del complete.kl_coeff
    assert list(iter_missing_attributes([complete])) == ["KLCoeffMixin.kl_coeff"]


def test_a_users_class_with_the_name_of_an_rllib_class_has_no_requirements():
    assert list(iter_missing_attributes([type("KLCoeffMixin", (), {})()])) == []


@pytest.mark.skipif(RECORD_FILE.read_text().split()[0] != ray.__version__, reason="The record is of another Ray.")
def test_the_record_of_known_attributes_matches_its_ray():
    assert RECORD_FILE.read_text() == format_record()
