# The names, types and defaults are those of Tailscale's chart, from 1.92.5 to 1.102.3.
oauth:
  clientId: ""
  clientSecret: ""
  audience: ""
operatorConfig:
  defaultTags: [tag:k8s-operator]
proxyConfig:
  defaultTags: tag:k8s
