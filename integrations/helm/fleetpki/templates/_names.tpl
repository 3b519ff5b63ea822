{{/* The name of the release's objects, before that of a component. */}}
{{- define "fleetpki.name" -}}
{{ .Release.Name }}{{ if not (contains "fleetpki" .Release.Name) }}-fleetpki{{ end }}
{{- end }}

{{- define "fleetpki.selector" -}}
app.kubernetes.io/name: fleetpki
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "fleetpki.labels" -}}
{{ include "fleetpki.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version | replace "+" "_" }}
{{- end }}
