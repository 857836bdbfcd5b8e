"""moto's S3 server on loopback, with injected faults. The `s3_bucket` fixture directs every S3 client to it."""

import itertools
import logging
import os
import socket
import threading

import pytest
lazy from moto.core import DEFAULT_ACCOUNT_ID
lazy from moto.moto_server.werkzeug_app import create_backend_app
lazy from moto.s3.models import s3_backends
lazy from werkzeug.serving import make_server

from bigkge.utils.locations import validate_location

ACCESS_KEY = "AKIATESTACCESSKEY"
SECRET_KEY = "test/secret+key"
REGION = "us-east-1"
REFUSAL_BODY = b"<Error><Code>InvalidAccessKeyId</Code><Message>The access key does not exist.</Message></Error>"
BUCKET_NUMBERS = itertools.count()


class FaultInjector:
    """WSGI middleware that refuses some requests, or drops every connection after some number of requests."""

    def __init__(self, application):
        self.application = application
        self.lock = threading.Lock()
        self.backend_lock = threading.Lock()  # moto closes a replaced object, even while a request reads it
        self.reset_faults()

    def reset_faults(self):
        self.refused_access_key = None
        self.refused_query = None
        self.request_limit = None
        self.request_count = 0

    def __call__(self, environment, start_response):
        with self.lock:
            self.request_count += 1
            is_stopped = self.request_limit is not None and self.request_count > self.request_limit
        if is_stopped:
            environment["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        is_key_refused = f"Credential={self.refused_access_key}/" in environment.get("HTTP_AUTHORIZATION", "")
        if is_key_refused or self.refused_query in environment["QUERY_STRING"].split("&"):
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [] if environment["REQUEST_METHOD"] == "HEAD" else [REFUSAL_BODY]
        with self.backend_lock:
            return self.application(environment, start_response)


class MockBucket:
    """A new bucket. Its methods reach the server's state directly, without requests."""

    def __init__(self, fault_injector):
        self.name = f"bucket-{next(BUCKET_NUMBERS)}"
        self.url = f"s3://{self.name}"
        self.path = validate_location(self.url, "url")
        self._fault_injector = fault_injector
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._bucket = self._backend.create_bucket(self.name, REGION)

    @property
    def request_count(self):
        """The number of requests since the last change of the faults."""
        return self._fault_injector.request_count

    def put_objects(self, contents_by_key):
        with self._fault_injector.backend_lock:
            for key, contents in contents_by_key.items():
                self._backend.put_object(self.name, key, contents)

    def get_objects(self):
        """Return the contents by key, without the empty objects that mark directories."""
        return {key: self._bucket.keys[key].value for key in self._bucket.keys if not key.endswith("/")}

    def refuse_credentials(self):
        """Answer 403 to the access key of the environment. Any other key is accepted."""
        self._fault_injector.refused_access_key = ACCESS_KEY

    def refuse_part(self, part_number):
        """Answer 403 to this part of every multipart upload."""
        self._fault_injector.refused_query = f"partNumber={part_number}"

    def stop_after(self, request_count):
        self.restore_service()
        self._fault_injector.request_limit = request_count

    def restore_service(self):
        self._fault_injector.reset_faults()


@pytest.fixture(scope="session")
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, FaultInjector(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def s3_bucket(s3_server, monkeypatch):
    """Every setting is explicit, so that no client looks for a profile, instance metadata or a real endpoint."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_server.port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    s3_server.app.reset_faults()
    return MockBucket(s3_server.app)
