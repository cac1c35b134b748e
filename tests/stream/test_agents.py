import subprocess
import sys


def test_listing_the_agents_loads_no_third_party_library():
    program = (
        "import sys; from worker.stream.agents import AGENTS;"
        "print(*AGENTS, *{'numpy', 'sqlalchemy', 'confluent_kafka', 'pydantic'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["scorer", "recorder", "auditor", "forwarder", "connectors"]
