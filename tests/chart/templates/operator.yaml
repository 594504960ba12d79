apiVersion: v1
kind: ServiceAccount
metadata:
  # Whatever the release is called.
  name: operator
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: operator
spec:
  selector:
    matchLabels: {app: operator}
  template:
    metadata:
      labels: {app: operator}
    spec:
      serviceAccountName: operator
      containers:
        - name: operator
          image: never-pulled
          env:
            - name: OPERATOR_INITIAL_TAGS
              value: {{ join "," .Values.operatorConfig.defaultTags | quote }}
            - name: PROXY_TAGS
              value: {{ .Values.proxyConfig.defaultTags | quote }}
            {{- if .Values.oauth.audience }}
            - name: CLIENT_ID
              value: {{ .Values.oauth.clientId | quote }}
            {{- end }}
          volumeMounts:
            - name: credential
              mountPath: /var/run/secrets/tailscale/serviceaccount
      volumes:
        - name: credential
          {{- if .Values.oauth.audience }}
          projected:
            sources:
              - serviceAccountToken:
                  path: token
                  audience: {{ .Values.oauth.audience | quote }}
                  expirationSeconds: 3600
          {{- else }}
          secret:
            secretName: operator-oauth
          {{- end }}
