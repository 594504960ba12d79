# Gives each new pod an AWS token and the SDK's variables, with no webhook, if its ServiceAccount
# has the annotation eks.amazonaws.com/role-arn. Save this as pod-identity.yaml, and apply it once:
#   $ kubectl apply -f pod-identity.yaml
# Pods that exist get nothing until they are made again:
#   $ kubectl rollout restart --namespace NAMESPACE deployment/NAME
# Kubernetes 1.36 and later serve this as v1, which `--api-version v1` prints.
# 1.34 and 1.35 serve it as v1beta1, once every API server has both of these flags:
#   --feature-gates=MutatingAdmissionPolicy=true
#   --runtime-config=admissionregistration.k8s.io/v1beta1=true
# On an older cluster, use the aws-pod snippet.
apiVersion: admissionregistration.k8s.io/@VERSION@
kind: MutatingAdmissionPolicy
metadata:
  name: keywell-pod-identity
spec:
  # If the policy fails, the pod starts without an identity.
  failurePolicy: Ignore
  # Covers sidecars that are added later in admission.
  reinvocationPolicy: IfNeeded
  # The policy runs once for each ServiceAccount in the pod's namespace, as `params`.
  paramKind:
    apiVersion: v1
    kind: ServiceAccount
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  matchConditions:
    # A mirror pod has no account, so it never matches.
    - name: the-pods-account-names-a-role
      expression: |-
        params != null
        && params.metadata.name == object.spec.?serviceAccountName.orValue("")
        && params.metadata.?annotations[?"eks.amazonaws.com/role-arn"].orValue("").trim() != ""
  variables:
    # The names that EKS's webhook uses, so that the two never double up.
    - name: volume
      expression: '"aws-iam-token"'
    - name: folder
      expression: '"/var/run/secrets/eks.amazonaws.com/serviceaccount"'
    - name: file
      expression: variables.folder + "/token"
    # The kubelet expands $(NAME) in a value, and reads $$ as $.
    - name: role
      expression: |-
        params.metadata.annotations["eks.amazonaws.com/role-arn"].trim().replace("$", "$$")
    - name: audience
      expression: |-
        params.metadata.annotations[?"eks.amazonaws.com/audience"].orValue("").trim()
    - name: skipped
      expression: |-
        object.metadata.?annotations[?"eks.amazonaws.com/skip-containers"].orValue("")
          .split(",").map(name, name.trim())
    # STS takes 2 to 64 characters. A name that is yet to be generated will have 6 to 63.
    - name: nameFits
      expression: |-
        object.metadata.?name.orValue("").size() != 1
        && object.metadata.?name.orValue("").size() <= 64
    - name: env
      expression: |-
        [
          dyn({"name": "AWS_ROLE_ARN", "value": string(variables.role)}),
          dyn({"name": "AWS_WEB_IDENTITY_TOKEN_FILE", "value": variables.file}),
          dyn({"name": "AWS_STS_REGIONAL_ENDPOINTS", "value": "regional"})
        ] + (!variables.nameFits ? [] : [
          dyn({
            "name": dyn("AWS_ROLE_SESSION_NAME"),
            "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.name"}})
          })
        ])
    - name: region
      expression: |-
        [
          dyn({"name": "AWS_REGION", "value": "@REGION@"}),
          dyn({"name": "AWS_DEFAULT_REGION", "value": "@REGION@"})
        ]
    - name: namesakes
      expression: object.spec.?volumes.orValue([]).filter(v, v.name == variables.volume)
    # False if the pod uses the volume's name for something else. It is then left alone.
    - name: volumeFits
      expression: |-
        variables.namesakes.all(v, v.?projected.?sources.orValue([]).exists(source,
          source.?serviceAccountToken.?path.orValue("") == "token"))
    - name: listed
      expression: |-
        object.spec.?initContainers.orValue([]).transformList(i, c,
          {"path": dyn("/spec/initContainers/" + string(i)), "spec": dyn(c)})
        + object.spec.containers.transformList(i, c,
          {"path": dyn("/spec/containers/" + string(i)), "spec": dyn(c)})
    - name: containers
      expression: |-
        variables.listed.filter(c, !(c.spec.name in variables.skipped)).map(c, {
          "path": dyn(c.path),
          "own": dyn(c.spec.?env.orValue([]).filter(e, e.name.startsWith("AWS_"))),
          "env": dyn(c.spec.?env.orValue([])),
          "mounts": dyn(c.spec.?volumeMounts.orValue([])),
          "devices": dyn(c.spec.?volumeDevices.orValue([])),
          "inFolder": dyn(c.spec.?volumeMounts.orValue([]).filter(m,
            (m.mountPath + "/").startsWith(variables.folder + "/")))
        })
    # A container gets a working set or nothing. It gets nothing if it names another token file,
    # blanks the role, has something else in the token's folder, or has its identity already.
    - name: served
      expression: |-
        variables.containers.filter(c,
          variables.volumeFits
          && !c.own.exists(e,
            e.name == "AWS_WEB_IDENTITY_TOKEN_FILE" && e.?value.orValue("") != variables.file)
          && !c.own.exists(e,
            e.name == "AWS_ROLE_ARN" && e.?value.orValue("") == "" && !has(e.valueFrom))
          && !c.devices.exists(d, (d.devicePath + "/").startsWith(variables.folder + "/"))
          && c.inFolder.all(m,
            m.name == variables.volume && m.mountPath in [variables.folder, variables.folder + "/"]
            && !has(m.subPath) && !has(m.subPathExpr))
          && !(c.inFolder.size() > 0
            && c.own.exists(e, e.name == "AWS_ROLE_ARN")
            && c.own.exists(e, e.name == "AWS_WEB_IDENTITY_TOKEN_FILE")))
  # JSON patches, since an ApplyConfiguration refuses a pod that repeats a variable or a port.
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.served.map(c, JSONPatch{
            op: "add",
            path: c.path + "/env",
            value: c.env
              + variables.env.filter(new, !c.own.exists(e, e.name == new.name))
              + (c.own.exists(e, e.name in ["AWS_REGION", "AWS_DEFAULT_REGION"])
                ? [] : variables.region)
          })
          + variables.served.filter(c, c.inFolder.size() == 0).map(c, JSONPatch{
            op: "add",
            path: c.path + "/volumeMounts",
            value: c.mounts + [{
              "name": dyn(variables.volume),
              "mountPath": dyn(variables.folder),
              "readOnly": dyn(true)
            }]
          })
          + (variables.served.size() == 0 || variables.namesakes.size() > 0 ? [] :
            (has(object.spec.volumes) ? [] : [JSONPatch{op: "add", path: "/spec/volumes", value: []}])
            + [JSONPatch{
              op: "add",
              path: "/spec/volumes/-",
              value: {
                "name": dyn(variables.volume),
                "projected": dyn({"sources": [{"serviceAccountToken": {
                  "path": dyn("token"),
                  "audience": dyn(variables.audience != "" ? variables.audience : "sts.amazonaws.com"),
                  "expirationSeconds": dyn(3600)
                }}]})
              }
            }])
---
apiVersion: admissionregistration.k8s.io/@VERSION@
kind: MutatingAdmissionPolicyBinding
metadata:
  name: keywell-pod-identity
spec:
  policyName: keywell-pod-identity
  paramRef:
    # Which ServiceAccounts are looked at, by their labels. {} is all of them.
    selector: @SELECTOR@
    parameterNotFoundAction: Allow
