AWSTemplateFormatVersion: "2010-09-09"
Description: keywell - CloudFront in front of the private bucket of issuers' documents

Parameters:
  Name: {Type: String}
  Origin: {Type: String, Description: The bucket's regional domain name}
  DomainName: {Type: String}
  CertificateArn: {Type: String}

Conditions:
  HasDomain: !Not [!Equals [!Ref DomainName, ""]]

# Both outlive the stack, as the issuers do: a distribution's own domain never comes back.
# scripts/uninstall.sh then knows them by their Description and Comment.
# `publish` writes the bucket policy that lets the distribution in.
Resources:
  OriginAccess:
    Type: AWS::CloudFront::OriginAccessControl
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      OriginAccessControlConfig:
        # An earlier one may still be there.
        Name: !Sub
          - ${Name}-${Stack}
          - Stack: !Select [2, !Split [/, !Ref AWS::StackId]]
        Description: !Sub keywell ${Name}
        OriginAccessControlOriginType: s3
        SigningBehavior: always
        SigningProtocol: sigv4

  Distribution:
    Type: AWS::CloudFront::Distribution
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Tags: [{Key: "keywell:stack", Value: !Ref Name}]
      DistributionConfig:
        Enabled: true
        Comment: !Sub keywell ${Name}
        HttpVersion: http2
        IPV6Enabled: true
        Aliases: !If [HasDomain, [!Ref DomainName], !Ref AWS::NoValue]
        ViewerCertificate: !If
          - HasDomain
          - AcmCertificateArn: !Ref CertificateArn
            SslSupportMethod: sni-only
            MinimumProtocolVersion: TLSv1.2_2021
          - CloudFrontDefaultCertificate: true
        Origins:
          - Id: bucket
            DomainName: !Ref Origin
            OriginAccessControlId: !Ref OriginAccess
            S3OriginConfig: {OriginAccessIdentity: ""}
        DefaultCacheBehavior:
          TargetOriginId: bucket
          ViewerProtocolPolicy: https-only
          AllowedMethods: [GET, HEAD]
          # The managed CachingDisabled. No edge holds a revoked key, and `publish` sees what all serve.
          CachePolicyId: 4135ea2d-6df8-44a3-9df3-4b5a84be39ad
        # Errors are otherwise cached, whatever the policy.
        CustomErrorResponses:
          - {ErrorCode: 400, ErrorCachingMinTTL: 0}
          - {ErrorCode: 403, ErrorCachingMinTTL: 0}
          - {ErrorCode: 404, ErrorCachingMinTTL: 0}
          - {ErrorCode: 405, ErrorCachingMinTTL: 0}
          - {ErrorCode: 414, ErrorCachingMinTTL: 0}
          - {ErrorCode: 500, ErrorCachingMinTTL: 0}
          - {ErrorCode: 501, ErrorCachingMinTTL: 0}
          - {ErrorCode: 502, ErrorCachingMinTTL: 0}
          - {ErrorCode: 503, ErrorCachingMinTTL: 0}
          - {ErrorCode: 504, ErrorCachingMinTTL: 0}

Outputs:
  Id:
    Value: !Ref Distribution
  Domain:
    Value: !GetAtt Distribution.DomainName
  Host:
    Description: The host in issuers' URLs
    Value: !If [HasDomain, !Ref DomainName, !GetAtt Distribution.DomainName]
