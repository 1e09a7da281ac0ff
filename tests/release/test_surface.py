"""A program written against a release keeps working: the public surface may only grow."""

import json

import pytest

import budwood as bw
from release import surface
from support.serving import serving


def pinned(release, part):
    entries = map(json.loads, (release / "surface.jsonl").read_text().splitlines())
    return {key: value for entry_part, key, value in entries if entry_part == part}


def lost_fields(old, new):
    return {key: lost for key, fields in old.items() if (lost := set(fields) - set(new[key]))}


def test_names_keep_their_signatures(release):
    exported = {*surface.public_paths(), *surface.DOCUMENTED}
    faults = []
    for path, old in pinned(release, "names").items():
        if "." not in path.partition(":")[2] and path not in exported:
            faults.append(f"{path} left __all__")
        new = surface.describe(path)
        for part in ("members", "bases"):
            faults += [f"{path} lost {name}" for name in old.get(part, ()) if name not in new[part]]
        if old.get("parameters") is not None:
            faults += [f"{path} {fault}" for fault in surface.breaks(old["parameters"], new["parameters"])]
    assert faults == []


def test_commands_keep_their_options(release):
    commands = surface.describe_commands()
    for command, options in pinned(release, "commands").items():
        assert options.keys() <= commands[command].keys(), command
        for flag, new in commands[command].items():
            if (old := options.get(flag)) is None:
                assert new["default"] != surface.REQUIRED or options.keys() & new["spellings"], (
                    command,
                    flag,
                )
                continue
            assert new["values"] == old["values"], (command, flag)
            assert new["repeats"] >= old["repeats"], (command, flag)
            assert surface.keeps_default(old["default"], new["default"]), (command, flag)
            assert not new["choices"] or set(old["choices"]) <= set(new["choices"]), (command, flag)


def test_json_output_keeps_its_fields(release):
    assert lost_fields(pinned(release, "json"), surface.describe_json()) == {}


def test_routes_keep_their_fields(release):
    with serving(bw.LLM("model")) as server:
        assert lost_fields(pinned(release, "routes"), surface.describe_routes(server.url)) == {}


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (lambda a, b=1, extra=0, *, c=2, more=3: 0, []),
        (lambda a, b=1, c=2: 0, []),
        (lambda a, extra=0, b=1, *, c=2: 0, ["moved b"]),
        (lambda a, *, b=1, c=2: 0, ["moved b"]),
        (lambda a, b=1: 0, ["lost c"]),
        (lambda a, b=5, *, c=2: 0, ["changed the default of b"]),
        (lambda a, b=1, *, c=2, more: 0, ["requires more"]),
    ],
)
def test_additions_are_told_from_breaks(new, faults):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert list(surface.breaks(old, surface.parameters(new))) == faults


def test_odd_arguments_that_the_first_release_took_still_work():
    layer, x = bw.nn.Linear(2, 2), bw.tensor([1.0, 2.0])
    schedule = bw.optim.lr_scheduler.StepLR(bw.optim.SGD(layer.parameters(), lr=1), float("inf"))
    schedule.step()
    assert schedule.get_last_lr() == [1]
    assert len(list(bw.data.DataLoader(x, num_workers=False))) == 2
    assert layer.add_lora(2, bw.tensor(4.0)).scale == 2
    assert bw.einsum("i,i", [x], [x]).item() == 5
