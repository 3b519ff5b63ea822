{{/*
fleetpki.server renders the objects of the authorities, or of one entry of frontends. It takes a dict:

  root       the chart's context
  component  the end of the objects' names
  path       where values stands in values.yaml, for errors
  values     the user's values for this component
  command    serve or frontend
  config     the settings that the chart adds to the user's
  ports      those of the Service, by name
  own        the env, volumeMounts and volumes of the role
  claims     the names of the volumes that outlive a pod
*/}}
{{- define "fleetpki.server" }}
{{- $_ := set .config "metrics-listen" ":9140" }}
{{- $_ := set . "image" (.values.image | default .root.Values.image) }}
{{- include "fleetpki.checkServer" . }}
{{- $name := printf "%s-%s" (include "fleetpki.name" .root) .component }}
{{- if gt (len $name) 52 }}
  {{- fail (printf "%s is longer than the 52 characters that a StatefulSet's name may have; shorten the name of the release or of the frontend" $name) }}
{{- end }}
{{- $component := dict "app.kubernetes.io/component" .component }}
{{- $selector := merge (include "fleetpki.selector" .root | fromYaml) $component }}
{{- $labels := merge (include "fleetpki.labels" .root | fromYaml) $component }}
{{- $config := toYaml (merge (dict) .config (.values.settings | default dict)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
data:
  config.yaml: {{ toJson $config }}
{{- if or .ports .values.service.ports }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations: {{- toYaml .values.service.annotations | nindent 4 }}
spec:
  type: {{ .values.service.type }}
  {{- if ne .values.service.type "ClusterIP" }}
  # Rate limits and the policy go by the client's own address.
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    {{- range $key, $port := .ports }}
    - {name: {{ $key }}, port: {{ $port }}}
    {{- end }}
    {{- with .values.service.ports }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
---
# The metrics need no login, so they stay out of the Service that may face the world.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: fleetpki-metrics, port: 9140}
{{- if gt (int .values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
{{- end }}
---
# fleetpki knows a server by its host name, and waits for one that is away. So a new pod must have the old one's name.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ int .values.replicas }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml (merge (dict) $selector .values.podLabels) | nindent 8 }}
      annotations:
        {{- toYaml (merge (dict "fleetpki/config" (sha256sum $config) "fleetpki/image" .image) .values.podAnnotations) | nindent 8 }}
    spec: {{- include "fleetpki.pod" (merge (dict "name" $name "selector" $selector) .) | nindent 6 }}
  {{- with .claims }}
  volumeClaimTemplates:
    {{- range . }}
    - metadata: {name: {{ . }}}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $.values.storage.size }}}}
        {{- with $.values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
