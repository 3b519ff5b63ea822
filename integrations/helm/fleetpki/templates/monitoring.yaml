{{- $labels := merge (include "fleetpki.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "fleetpki.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fleetpki.selector" . | nindent 6 }}
  endpoints:
    - port: fleetpki-metrics
      # The rules expect jobs whose names begin with "fleetpki", and authorities that differ in no label but instance.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_service_name], regex: "(?:fleetpki-)?(.*)-pods", targetLabel: job, replacement: fleetpki-$1}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "fleetpki.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
{{- /* This is a copy of packaging/prometheus/alerts.yml, since a chart cannot read outside itself. A test compares them. */}}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
