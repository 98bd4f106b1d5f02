import invented_devices as devices
from tierbench.models.spec import load_model
from tierbench.roofline.bound import Level
from tierbench.roofline.costs.features import _level_shares, unknown_features, with_features
from tierbench.roofline.costs.library import library_kernels

FAMILIES = ("stem", "separable", "grouped", "pools", "signal", "transformer", "recurrent", "movement", "wide")


def test_every_feature_that_is_counted_may_be_stored():
    model, counted = devices.library_model(), set()
    for name in (f"generic-{family}-{number}" for family in FAMILIES for number in range(4)):
        for _, features in with_features(library_kernels(load_model(name), model.rules), devices.CEILINGS):
            counted.update(features)
    assert len(counted) > 40
    cost = model.classes[0].model_copy(
        update={"seconds_per": dict.fromkeys([*counted, "compute: other"], 1.0)}
    )
    assert unknown_features(model.model_copy(update={"classes": [cost]})) == ["compute: other"]


def test_an_l3_that_is_smaller_than_all_the_l2s_serves_what_they_evict():
    levels = [Level("L2", 100, 1000), Level("L3", 10, 500), Level("DRAM", 1, None)]
    shares = {level.name: share for level, _, share in _level_shares(750, levels)}
    assert shares["DRAM"] == 0 < shares["L3"] and shares["L2"] + shares["L3"] == 1
