import copy
import json
import pickle
import runpy

from peft import PeftType

from peft_loraxs.compat import patches


def test_the_enum_gains_a_real_member_once():
    count, member = len(PeftType), patches.LORAXS
    assert runpy.run_path(patches.__file__)["LORAXS"] is member
    assert member is PeftType.LORAXS is PeftType("LORAXS") is PeftType["LORAXS"] is copy.deepcopy(member)
    assert pickle.loads(pickle.dumps(member)) is member
    assert list(PeftType).count(member) == 1
    assert len(PeftType) == count
    assert json.dumps({member: member}) == '{"LORAXS": "LORAXS"}'
