"""Finds a bucket's address and credentials, as keyword arguments for obstore's stores.

We ask Beam and the clouds' own libraries for them, so that Beam's flags, profiles and the
environment mean what they mean in any other pipeline.
"""

import contextlib
import datetime
import errno
import os
import re
from pathlib import Path
from typing import Any

from beamfed.errors import import_extra

EXTRAS = {"s3": "aws", "gs": "gcp"}  # the extra of beamfed that each scheme needs
# If one of these environment variables changes, the settings are worked out again.
VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_ACCESS_KEY_ID"),
    "STORAGE_EMULATOR_HOST",
)
_AMAZON = re.compile(r"(https?)://s3(?:[.-][a-z]+(?:-[a-z]+)+-\d+)?\.(amazonaws\.com(?:\.cn)?)")
# boto3 renews temporary keys once they have less than this left.
_KEYS_LAST = datetime.timedelta(minutes=10)


def s3_settings(options: Any, bucket: str) -> dict[str, Any]:
    client = _boto_client(options)
    if (credentials := client._request_signer._credentials) is None:
        raise PermissionError(
            errno.EACCES,
            "No AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY",
        )

    def current_keys() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + _KEYS_LAST,
        }

    endpoint, region = client.meta.endpoint_url.rstrip("/"), client.meta.region_name
    if amazon := _AMAZON.fullmatch(endpoint):
        region = _region_of(client, bucket)
        endpoint = f"{amazon[1]}://s3.{region}.{amazon[2]}"
    in_host = (client.meta.config.s3 or {}).get("addressing_style") == "virtual"
    if in_host:
        endpoint = endpoint.replace("://", f"://{bucket}.", 1)
    verify = client._endpoint.http_session._verify  # a truth value, or a file of certificates
    trust = {"root_certificate": Path(verify).read_bytes()} if isinstance(verify, str) else {}
    return {
        "aws_endpoint_url_s3": endpoint,
        "virtual_hosted_style_request": in_host,
        "region": "us-east-1" if region in (None, "aws-global") else region,
        "disable_bulk_delete": True,  # which not every S3 server has
        "credential_provider": current_keys,
        "client_options": {"allow_invalid_certificates": verify is False, **trust},
    }


def _boto_client(options: Any) -> Any:
    import_extra("boto3", "aws")
    from apache_beam.io.aws.s3io import S3IO

    return S3IO(options=options).client.client  # boto3's, inside two wrappers


def _region_of(client: Any, bucket: str) -> str:
    """Returns the bucket's region, which is the only one that Amazon serves it from.

    Amazon names the region in a header, even when it refuses the request.
    """
    try:
        answer = client.head_bucket(Bucket=bucket)
    except client.exceptions.ClientError as error:
        answer = error.response
    with contextlib.suppress(KeyError):
        return str(answer["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"])
    return str(client.meta.region_name).replace("aws-global", "us-east-1")


def cloud_storage_settings(options: Any) -> dict[str, Any]:
    transport = import_extra("google.auth.transport.requests", "gcp")
    from apache_beam.internal.gcp import auth

    emulator = os.getenv("STORAGE_EMULATOR_HOST")
    anonymous = emulator or options.get_all_options().get("no_auth")
    credentials: Any = None if anonymous else auth.get_service_credentials(options)

    def current_token() -> dict[str, Any]:
        if credentials is None:
            return {"token": "anonymous", "expires_at": None}
        if not credentials.valid:
            credentials.refresh(transport.Request())
        expiry = credentials.expiry
        return {
            "token": credentials.token,
            "expires_at": expiry and expiry.replace(tzinfo=datetime.UTC),
        }

    domain = os.getenv("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or getattr(
        credentials, "universe_domain", "googleapis.com"
    )
    return {
        "base_url": (emulator or f"https://storage.{domain}").rstrip("/"),
        "skip_signature": credentials is None,
        # obstore signs a write despite `skip_signature`, and without a provider it would ask the
        # metadata server.
        "credential_provider": current_token,
        # Otherwise the service unpacks an object that is stored with gzip, and ignores the range.
        "client_options": {"default_headers": {"Accept-Encoding": "gzip"}},
    }
