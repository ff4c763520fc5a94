"""The set-up takes the first driver that works, and allows skipping only where none can."""

import opencl_driver
import pytest
from opencl_driver import NoDriver


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine whose first driver is refused, and that can get those in `working`."""
    (entry := tmp_path / "pocl.icd").write_text("refused")
    (vendors := tmp_path / "vendors").mkdir()
    for name in ("broken", "system"):
        (vendors / f"{name}.icd").write_text(f"{name}\n")
    (conda := tmp_path / "pocl/etc/OpenCL/vendors").mkdir(parents=True)
    (conda / "pocl.icd").write_text("conda\n")

    def provide(working, expected=False):
        def check(library=None):
            library = library or (entry.read_text().strip() if entry.exists() else "system")
            if not str(library).endswith(working):
                raise NoDriver(f"{library} does not work")

        replaced = {
            "ENVIRONMENT": tmp_path,
            "RECORD": tmp_path / "record",
            "SYSTEM_VENDORS": vendors,
            "check": check,
            "entry": lambda: entry,
            "is_expected_to_work": lambda: expected,
            "_is_x86_linux": lambda: True,
            "_run": lambda *command: None,
        }
        for name, value in replaced.items():
            monkeypatch.setattr(opencl_driver, name, value)
        opencl_driver.provide()
        return entry.read_text().strip() if entry.exists() else None

    return provide


def test_the_first_driver_that_works_is_taken(machine, tmp_path):
    assert machine(("refused", "conda")) == "refused"
    assert machine(("libintelocl.so",)) == str(tmp_path / "intel/lib/libintelocl.so")
    assert machine(("conda",)) == "conda"
    assert machine(("system", "libintelocl.so")) is None
    assert not (tmp_path / "record").exists()


def test_skipping_is_recorded_only_where_no_driver_was_expected(machine, tmp_path):
    with pytest.raises(SystemExit, match="should work on this machine"):
        machine((), expected=True)
    assert not (tmp_path / "record").exists()
    assert machine(()) == "refused"
    assert "broken does not work" in (tmp_path / "record").read_text()
    machine(("conda",))
    assert not (tmp_path / "record").exists()
