import pytest

from support.station import Station


@pytest.fixture
def station(tmp_path):
    in_process_appliance = Station(tmp_path / "data")
    yield in_process_appliance
    in_process_appliance.close()
