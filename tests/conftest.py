import os

# Tests run side by side, and their models are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--all-operators", action="store_true", help="all of OpInfo, not a share")
    parser.addoption("--operator-seed", type=int, default=0, help="chooses OpInfo's samples")
    parser.addoption("--fuzz-count", type=int, default=None, help="how many cases a fuzzer tries")
    parser.addoption("--fuzz-seed", type=int, default=None, help="the seed of its first case")
