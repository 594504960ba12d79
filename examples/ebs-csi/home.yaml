# The EBS CSI driver, on a cluster whose nodes are EC2 instances. The stack's own boundary cancels
# all of this, so deploy boundary.yaml first: see docs/add-ons.md.
version: 1
name: home
identities:
  ebs-csi:
    serviceAccount: kube-system/ebs-csi-controller-sa
    aws:
      inlinePolicy:
        Version: "2012-10-17"
        Statement:
          # The boundary keeps these to the cluster's own volumes, snapshots and nodes.
          - Effect: Allow
            Action:
              - ec2:AttachVolume
              - ec2:CreateSnapshot
              - ec2:CreateTags
              - ec2:CreateVolume
              - ec2:DeleteSnapshot
              - ec2:DeleteVolume
              - ec2:DescribeAvailabilityZones
              - ec2:DescribeInstances
              - ec2:DescribeInstanceTypes
              - ec2:DescribeSnapshots
              - ec2:DescribeVolumes
              - ec2:DescribeVolumesModifications
              - ec2:DescribeVolumeStatus
              - ec2:DetachVolume
              - ec2:ModifyVolume
            Resource: "*"
