# Gives each new pod a token and the SDK's variables, with no webhook, for each cloud that its
# ServiceAccount's annotations name: AWS, Entra and Google. The service-account snippet has them.
# Save this as pod-identity.yaml, and apply it once:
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
    - name: the-pods-account-names-a-cloud
      expression: |-
        params != null
        && params.metadata.name == object.spec.?serviceAccountName.orValue("")
        && [
          "eks.amazonaws.com/role-arn",
          "azure.workload.identity/client-id",
          "keywell/google-credential-file"
        ].exists(key, params.metadata.?annotations[?key].hasValue())
  variables:
    - name: account
      expression: params.metadata.annotations
    - name: pod
      expression: object.metadata.?annotations.orValue({})
    # What the account asks of each cloud. `on` is false if it asks nothing, or too little.
    #   volume, folder: those of EKS's and Azure's webhooks, so that the two never double up
    #   variable, file: how the SDK finds the token, or the file that leads to it
    #   needs:          the other variables that it cannot do without
    #   copies:         the account's annotations that become files, by the file's name
    - name: aws
      expression: |-
        {
          "on": dyn(variables.account[?"eks.amazonaws.com/role-arn"].orValue("").trim() != ""),
          "prefix": dyn("AWS_"),
          "volume": dyn("aws-iam-token"),
          "folder": dyn("/var/run/secrets/eks.amazonaws.com/serviceaccount"),
          "token": dyn("token"),
          "audience": dyn(variables.account[?"eks.amazonaws.com/audience"].orValue("").trim()),
          "defaultAudience": dyn("sts.amazonaws.com"),
          "variable": dyn("AWS_WEB_IDENTITY_TOKEN_FILE"),
          "file": dyn("token"),
          "needs": dyn(["AWS_ROLE_ARN"]),
          "copies": dyn({}),
          "skipped": dyn(variables.pod[?"eks.amazonaws.com/skip-containers"].orValue("")
            .split(",").map(name, name.trim()))
        }
    - name: entra
      expression: |-
        {
          "on": dyn(["client-id", "tenant-id"].all(key,
            variables.account[?("azure.workload.identity/" + key)].orValue("").trim() != "")),
          "prefix": dyn("AZURE_"),
          "volume": dyn("azure-identity-token"),
          "folder": dyn("/var/run/secrets/azure/tokens"),
          "token": dyn("azure-identity-token"),
          "audience": dyn(variables.account[?"keywell/entra-audience"].orValue("").trim()),
          "defaultAudience": dyn("api://AzureADTokenExchange"),
          "variable": dyn("AZURE_FEDERATED_TOKEN_FILE"),
          "file": dyn("azure-identity-token"),
          "needs": dyn(["AZURE_CLIENT_ID", "AZURE_TENANT_ID"]),
          "copies": dyn({}),
          "skipped": dyn(variables.pod[?"azure.workload.identity/skip-containers"].orValue("")
            .split(";").map(name, name.trim()))
        }
    - name: googleProvider
      expression: |-
        variables.account[?"keywell/google-credential-file"].orValue("")
          .find(r'"audience"\s*:\s*"//iam\.googleapis\.com/projects/[^"\\]+"').find('//[^"]+')
    - name: google
      expression: |-
        {
          "on": dyn(variables.googleProvider != ""),
          "prefix": dyn("GOOGLE_"),
          "volume": dyn("keywell-google"),
          "folder": dyn("/var/run/secrets/keywell/google"),
          "token": dyn("token"),
          "audience": dyn("https:" + variables.googleProvider),
          "variable": dyn("GOOGLE_APPLICATION_CREDENTIALS"),
          "file": dyn("credentials.json"),
          "needs": dyn([]),
          "copies": dyn({"credentials.json": "keywell/google-credential-file"}),
          "skipped": dyn([])
        }
    # A cloud is left out if the pod uses its volume's name for something else, or if a copy would
    # take the pod's annotations past their 256 KiB.
    - name: clouds
      expression: |-
        [variables.aws, variables.entra, variables.google].filter(cloud,
          cloud.on
          && object.spec.?volumes.orValue([]).filter(v, v.name == cloud.volume).all(v,
            v.?projected.?sources.orValue([]).exists(source,
              source.?serviceAccountToken.?path.orValue("") == cloud.token)
            && cloud.copies.all(file, v.projected.sources.exists(source,
              source.?downwardAPI.?items.orValue([]).exists(item, item.?path.orValue("") == file))))
          && cloud.copies.all(file, key,
            variables.pod.transformList(k, v, k != key, bytes(k + v).size()).sum()
              + bytes(key + variables.account[key]).size() <= 262144))
    # The kubelet expands $(NAME) in a value, and reads $$ as $.
    - name: fromAccount
      expression: |-
        [
          ["AWS_ROLE_ARN", "eks.amazonaws.com/role-arn"],
          ["AZURE_CLIENT_ID", "azure.workload.identity/client-id"],
          ["AZURE_TENANT_ID", "azure.workload.identity/tenant-id"]
        ].map(pair, dyn({
          "name": pair[0],
          "value": variables.account[?pair[1]].orValue("").trim().replace("$", "$$")
        }))
    # STS takes 2 to 64 characters. A name that is yet to be generated will have 6 to 63.
    - name: nameFits
      expression: |-
        object.metadata.?name.orValue("").size() != 1
        && object.metadata.?name.orValue("").size() <= 64
    # Each belongs to the cloud whose prefix it has.
    - name: env
      expression: |-
        variables.fromAccount
        + variables.clouds.map(cloud,
          dyn({"name": dyn(cloud.variable), "value": dyn(cloud.folder + "/" + cloud.file)}))
        + [
          dyn({"name": "AZURE_AUTHORITY_HOST", "value": "https://login.microsoftonline.com/"}),
          dyn({"name": "AWS_STS_REGIONAL_ENDPOINTS", "value": "regional"}),
          dyn({"name": "AWS_REGION", "value": "@REGION@"}),
          dyn({"name": "AWS_DEFAULT_REGION", "value": "@REGION@"})
        ] + (!variables.nameFits ? [] : [
          dyn({
            "name": dyn("AWS_ROLE_SESSION_NAME"),
            "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.name"}})
          })
        ])
    # A container that sets one of these gets neither.
    - name: regions
      expression: '["AWS_REGION", "AWS_DEFAULT_REGION"]'
    - name: skipped
      expression: |-
        variables.pod[?"keywell/skip-containers"].orValue("").split(",").map(name, name.trim())
    - name: listed
      expression: |-
        object.spec.?initContainers.orValue([]).transformList(i, c,
          {"path": dyn("/spec/initContainers/" + string(i)), "spec": dyn(c)})
        + object.spec.containers.transformList(i, c,
          {"path": dyn("/spec/containers/" + string(i)), "spec": dyn(c)})
    # What each container has already, for each cloud that does not skip it.
    - name: containers
      expression: |-
        variables.listed.filter(c, !(c.spec.name in variables.skipped)).map(c, {
          "path": dyn(c.path),
          "spec": dyn(c.spec),
          "slots": dyn(variables.clouds.filter(cloud, !(c.spec.name in cloud.skipped)).map(cloud, {
            "cloud": dyn(cloud),
            "own": dyn(c.spec.?env.orValue([]).filter(e, e.name.startsWith(cloud.prefix))),
            "inFolder": dyn(c.spec.?volumeMounts.orValue([]).filter(m,
              (m.mountPath + "/").startsWith(cloud.folder + "/")))
          }))
        })
    # Of each cloud, a container gets a working set or nothing. It gets nothing if it names another
    # file, blanks a variable, has something else in the token's folder, or has its identity already.
    - name: served
      expression: |-
        variables.containers.map(c, {
          "path": dyn(c.path),
          "spec": dyn(c.spec),
          "slots": dyn(c.slots.filter(s,
            !s.own.exists(e, e.name == s.cloud.variable
              && e.?value.orValue("") != s.cloud.folder + "/" + s.cloud.file)
            && !s.own.exists(e,
              e.name in s.cloud.needs && e.?value.orValue("") == "" && !has(e.valueFrom))
            && !c.spec.?volumeDevices.orValue([]).exists(d,
              (d.devicePath + "/").startsWith(s.cloud.folder + "/"))
            && s.inFolder.all(m,
              m.name == s.cloud.volume && m.mountPath in [s.cloud.folder, dyn(s.cloud.folder + "/")]
              && !has(m.subPath) && !has(m.subPathExpr))
            && !(s.inFolder.size() > 0
              && (s.cloud.needs + [s.cloud.variable]).all(name, s.own.exists(e, e.name == name)))))
        }).filter(c, c.slots.size() > 0)
    - name: present
      expression: |-
        variables.clouds.filter(cloud, object.spec.?volumes.orValue([]).exists(v, v.name == cloud.volume))
    - name: missing
      expression: |-
        variables.clouds.filter(cloud,
          !variables.present.exists(other, other.volume == cloud.volume)
          && variables.served.exists(c, c.slots.exists(s, s.cloud.volume == cloud.volume)))
    # A volume can show only the pod's own annotations. A pod that was copied may have lost them.
    - name: copied
      expression: |-
        (variables.missing + variables.present.filter(cloud,
          cloud.copies.exists(file, key, !(key in variables.pod))))
          .transformMapEntry(i, cloud, cloud.copies.transformMapEntry(file, key, {string(key): true}))
  # JSON patches, since an ApplyConfiguration refuses a pod that repeats a variable or a port.
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.served.map(c, JSONPatch{
            op: "add",
            path: c.path + "/env",
            value: c.spec.?env.orValue([]) + variables.env.filter(new, c.slots.exists(s,
              new.name.startsWith(s.cloud.prefix)
              && !s.own.exists(e, e.name == new.name
                || new.name in variables.regions && e.name in variables.regions)))
          })
          + variables.served.map(c, JSONPatch{
            op: "add",
            path: c.path + "/volumeMounts",
            value: c.spec.?volumeMounts.orValue([]) + c.slots.filter(s, s.inFolder.size() == 0).map(s, {
              "name": dyn(s.cloud.volume),
              "mountPath": dyn(s.cloud.folder),
              "readOnly": dyn(true)
            })
          })
          + (variables.missing.size() == 0 || has(object.spec.volumes) ? [] :
            [JSONPatch{op: "add", path: "/spec/volumes", value: []}])
          + variables.missing.map(cloud, JSONPatch{
            op: "add",
            path: "/spec/volumes/-",
            value: {
              "name": dyn(cloud.volume),
              "projected": dyn({"sources": [dyn({"serviceAccountToken": {
                "path": dyn(cloud.token),
                "audience": dyn(cloud.audience != "" ? cloud.audience : cloud.defaultAudience),
                "expirationSeconds": dyn(3600)
              }})] + cloud.copies.transformList(file, key, dyn({"downwardAPI": {"items": [{
                "path": dyn(file),
                "fieldRef": dyn({"fieldPath": "metadata.annotations['" + key + "']"})
              }]}}))})
            }
          })
          + (variables.copied.size() == 0 || has(object.metadata.annotations) ? [] :
            [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}])
          + variables.copied.map(key, JSONPatch{
            op: "add",
            path: "/metadata/annotations/" + jsonpatch.escapeKey(key),
            value: variables.account[key]
          })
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
