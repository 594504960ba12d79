"""Runs keywell on loopback. Importing it cuts this process off from the user's AWS account."""

import os

for _name in list(os.environ):
    if _name.startswith("AWS_"):
        del os.environ[_name]
os.environ |= {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1,localhost",
}
