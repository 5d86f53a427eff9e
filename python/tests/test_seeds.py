"""opdock's generator follows PyTorch's seed."""

import struct

import torch
from support import run_apart


def draw(device):
    return torch.rand(4, device=device).tolist()


def test_a_process_starts_from_pytorchs_seed(device):
    script = """
        import torch
        {}
        import opdock.torch
        print(torch.initial_seed(), torch.rand(4, device="opdock").tolist())
    """
    for seeding in ("", "torch.manual_seed(-7)"):
        seed, drawn = run_apart(script.format(seeding)).split(maxsplit=1)
        assert int(seed) != 0
        torch.manual_seed(int(seed))
        assert drawn.strip() == str(draw(device))


def test_the_state_opens_no_device_and_a_forked_process_may_use_it():
    run_apart("""
        import os, torch, opdock.torch

        def in_a_fork(work):
            if (child := os.fork()) == 0:
                os._exit(0 if work() else 1)
            assert os.waitpid(child, 0)[1] == 0

        def draw():
            return torch.rand(4, device="opdock").tolist()

        def reseed():
            with torch.random.fork_rng(device_type="opdock"):
                torch.manual_seed(5)
                inside = torch.opdock.initial_seed()
            return (inside, torch.opdock.initial_seed()) == (5, 3)

        def inherits():
            inherited = draw()
            torch.manual_seed(3)
            return inherited == draw()

        torch.manual_seed(3)
        assert reseed()
        in_a_fork(inherits)
        assert opdock.torch.device("reference").index == 0
        in_a_fork(reseed)
    """)


def test_a_seed_from_entropy_can_be_replayed(device):
    seed = torch.seed()
    drawn = draw(device)
    torch.opdock.seed()
    assert torch.opdock.initial_seed() != seed == torch.initial_seed()
    torch.opdock.manual_seed(seed)
    assert draw(device) == drawn


def test_fork_rng_restores_the_generator(device):
    with torch.random.fork_rng([device], device_type="opdock"):
        inside = draw(device)
        torch.manual_seed(9)
    assert draw(device) == inside != draw(device)


def test_a_state_has_format_version_1(device):
    torch.manual_seed(11)
    draw(device)
    saved = struct.pack("<BQQ", 1, 11, 1)
    assert bytes(torch.opdock.get_rng_state().tolist()) == saved
    expected = draw(device)
    torch.manual_seed(0)
    torch.opdock.set_rng_state(torch.tensor(list(saved), dtype=torch.uint8))
    assert draw(device) == expected
