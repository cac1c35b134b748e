from tests.support.plant_servers import mosquitto  # noqa: F401
