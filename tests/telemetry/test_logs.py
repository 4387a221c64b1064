import re
import subprocess
import sys

from tests.servers import generate_body


def logged_by(script):
    prelude = "import logging; from treadle.telemetry.logs import configure_logging\n"
    return subprocess.run([sys.executable, "-c", prelude + script], capture_output=True).stderr


def test_a_message_is_one_line_of_plain_text_however_often_logging_is_set_up():
    output = logged_by(
        "configure_logging('info'); configure_logging('info')\n"
        r"logging.getLogger('treadle.x').info('%s', 'a\n[forged] \x1b[2J \ud800 é')"
    )
    assert output.decode().split("] ", 1)[1] == r"a\n[forged] \x1b[2J \ud800 é" + "\n"


def test_a_programs_own_handlers_take_precedence():
    output = logged_by(
        "logging.basicConfig(format='mine: %(message)s'); configure_logging('warning')\n"
        "logging.getLogger('treadle.x').info('quiet'); logging.getLogger('treadle.x').error('loud')"
    )
    assert output == b"mine: loud\n"


def test_the_schedulers_lines_reach_the_servers_log(tiny_server):
    tiny_server.post("/generate", generate_body(90))
    assert re.search(r"\] Prefill batch.*#new-token: \d+", tiny_server.log())
    assert re.search(r"\] Decode batch.*#running-req: \d+", tiny_server.log())
