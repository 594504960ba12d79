block:
  BlockPublicAcls: true
  IgnorePublicAcls: true
  BlockPublicPolicy: false
  RestrictPublicBuckets: false
policy:
  Statement:
  - Action: s3:GetObject
    Effect: Allow
    Principal: '*'
    Resource:
    - arn:aws:s3:::upgraded-public-111122223333-us-east-1-an/.well-known/openid-configuration
    - arn:aws:s3:::upgraded-public-111122223333-us-east-1-an/openid/v1/jwks
    - arn:aws:s3:::upgraded-public-111122223333-us-east-1-an/*/.well-known/openid-configuration
    - arn:aws:s3:::upgraded-public-111122223333-us-east-1-an/*/openid/v1/jwks
    Sid: KeywellPublicDocuments
  Version: '2012-10-17'
objects:
  home/.well-known/openid-configuration:
    ContentType: application/json
    CacheControl: public, max-age=300
    ServerSideEncryption: AES256
    Metadata:
      keywell-marker: keywell-d9a9a04fc9f1
  home/openid/v1/jwks:
    ContentType: application/json
    CacheControl: public, max-age=300
    ServerSideEncryption: AES256
    Metadata:
      keywell-marker: keywell-d9a9a04fc9f1
  pulled/.well-known/openid-configuration:
    ContentType: application/json
    CacheControl: public, max-age=300
    ServerSideEncryption: AES256
    Metadata:
      keywell-marker: keywell-b9b18774824f
  pulled/openid/v1/jwks:
    ContentType: application/json
    CacheControl: public, max-age=300
    ServerSideEncryption: AES256
    Metadata:
      keywell-marker: keywell-b9b18774824f
  signer/.well-known/openid-configuration:
    ContentType: application/json
    CacheControl: public, max-age=1
    ServerSideEncryption: AES256
    Metadata:
      keywell-marker: keywell-9a88edfd80a5
  signer/openid/v1/jwks:
    ContentType: application/json
    CacheControl: public, max-age=1
    ServerSideEncryption: AES256
    Metadata:
      keywell-marker: keywell-9a88edfd80a5
