"""Write the logs in `logs/` again, by running nginx, Apache, gunicorn and Caddy on loopback.

    python -m tests.replay.record

It needs Linux, and Debian's packages of the servers. Each server is sent `REQUESTS`.
"""

import base64
import http.client
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.servers import free_port, wait_until

LOGS = Path(__file__).with_name("logs")
AGENT = 'Browser/1.0 ("quoted", back\\slash; a | b)'
REQUESTS = [  # peer, X-Forwarded-For, user, method, target
    *[("127.0.0.2", "203.0.113.7", "ann", "GET", '/api/items?q="a"')] * 4,
    *[("127.0.0.2", "198.51.100.9, 203.0.113.7", "ann", "POST", "/login")] * 2,
    *[("127.0.0.3", "203.0.113.8", "bo lee", "GET", "/caf%C3%A9")] * 3,
    *[("::1", f"2001:db8::{number}", "cy", "GET", "/api/items/7") for number in range(1, 5)],
]

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log nginx.log notice; events {}
http {
  log_format main '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent '
    '"$http_referer" "$http_user_agent" "$http_x_forwarded_for" rt=$request_time';
  log_format json escape=json '{"time_local":"$time_local","remote_addr":"$remote_addr",'
    '"remote_user":"$remote_user","request":"$request","status":$status,'
    '"http_user_agent":"$http_user_agent","http_x_forwarded_for":"$http_x_forwarded_for"}';
  access_log nginx.log main; access_log nginx-combined.log combined; access_log nginx.jsonl json;
  server { listen 127.0.0.1:PORT; listen [::1]:PORT; return 200 ok; }
}
"""
APACHE = r"""
LoadModule mpm_event_module /usr/lib/apache2/modules/mod_mpm_event.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
ServerName shop.example
Listen 127.0.0.1:PORT
Listen [::1]:PORT
User nobody
Group nogroup
PidFile apache.pid
ErrorLog errors
CustomLog apache-common.log "%h %l %u %t \"%r\" %>s %b"
CustomLog apache-vhost.log "%v:%p %h %l %u %t \"%r\" %>s %O \"%{Referer}i\" \"%{User-Agent}i\""
"""
CADDY = """
{
  admin off
  auto_https off
}
:PORT {
  bind 127.0.0.1 [::1]
  log
  error /login 500
  respond ok
}
"""
GUNICORN = """
bind = ["127.0.0.1:PORT", "[::1]:PORT"]
accesslog = errorlog = "gunicorn.log"
wsgi_app = "wsgiref.simple_server:demo_app"
control_socket_disable = True
"""
SERVERS = [  # its configuration, its time zone, and its command
    (NGINX, "Asia/Kolkata", ["nginx", "-p", ".", "-c", "config.py"]),
    (APACHE, "America/St_Johns", ["apache2", "-d", ".", "-f", "config.py", "-DFOREGROUND"]),
    (GUNICORN, "UTC", [sys.executable, "-m", "gunicorn", "-c", "config.py"]),
    (
        CADDY,
        "UTC",
        ["sh", "-c", "exec caddy run --adapter caddyfile --config config.py 2>caddy.jsonl"],
    ),
]


def is_listening(port):
    with socket.socket(socket.AF_INET6) as probe:
        return probe.connect_ex(("::1", port)) == 0


def send(port, peer, forwarded_for, user, method, target):
    host = "::1" if peer == "::1" else "127.0.0.1"
    login = base64.b64encode(f"{user}:x".encode()).decode()
    headers = {"Host": "shop.example", "User-Agent": AGENT, "X-Forwarded-For": forwarded_for}
    connection = http.client.HTTPConnection(host, port, timeout=10, source_address=(peer, 0))
    connection.request(method, target, headers=headers | {"Authorization": f"Basic {login}"})
    connection.getresponse().read()
    connection.close()


def record(config, zone, command, folder):
    port = free_port()
    (folder / "config.py").write_text(config.replace("PORT", str(port)))  # gunicorn needs ".py".
    environment = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "TZ": zone, "HOME": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as server:
        try:
            wait_until(lambda: is_listening(port), f"{command} to start")
            for request in REQUESTS:
                send(port, *request)
        finally:
            server.terminate()
    for log in *folder.glob("*.log"), *folder.glob("*.jsonl"):
        lines = log.read_text().replace(str(folder), ".").splitlines(keepends=True)
        (LOGS / log.name).write_text("".join(line for line in lines if " OS: " not in line))


if __name__ == "__main__":
    for each in SERVERS:
        with tempfile.TemporaryDirectory() as name:
            record(*each, Path(name))
