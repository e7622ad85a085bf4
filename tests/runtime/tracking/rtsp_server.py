"""A minimal RTSP camera on the loopback interface: MPEG-TS over interleaved RTP (RFC 2326)."""

import base64
import socketserver
import struct
import threading
from contextlib import contextmanager
from email.parser import BytesParser
from itertools import batched, takewhile

PASSWORD = "s3cr3t"
SESSION_DESCRIPTION = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\na=control:video\r\n"
AUTHORIZATION = f"Basic {base64.b64encode(f'admin:{PASSWORD}'.encode()).decode()}"


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        while self.server.clips and (request := self.rfile.readline()):
            lines = takewhile(bytes.strip, iter(self.rfile.readline, b""))
            headers, method = BytesParser().parsebytes(b"".join(lines)), request.split()[0]
            status, fields, body = "200 OK", {"CSeq": headers["CSeq"], "Session": 1}, ""
            if headers["Authorization"] != AUTHORIZATION:
                status, fields["WWW-Authenticate"] = "401 Unauthorized", 'Basic realm="camera"'
            elif method == b"DESCRIBE":
                body, fields["Content-Length"] = SESSION_DESCRIPTION, len(SESSION_DESCRIPTION)
            elif method == b"SETUP":
                fields["Transport"] = "RTP/AVP/TCP;unicast;interleaved=0-1"
            head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            self.wfile.write(f"RTSP/1.0 {status}\r\n{head}\r\n{body}".encode())
            if method == b"PLAY":
                for index, payload in enumerate(batched(self.server.clips.pop(0), 7 * 188)):
                    header = struct.pack(
                        ">cBHBBHII", b"$", 0, 12 + len(payload), 128, 33, index, 0, 1
                    )
                    self.wfile.write(header + bytes(payload))
                return


@contextmanager
def serve_clips(paths):
    """Yield a URL. Each connection plays the next MPEG-TS file in `paths`, and then drops."""
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.clips = [path.read_bytes() for path in paths]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"rtsp://admin:{PASSWORD}@127.0.0.1:{server.server_address[1]}/live?key={PASSWORD}"
        finally:
            server.shutdown()
