{{/* It takes the argument of fleetpki.server, with the objects' name and selector. */}}
{{- define "fleetpki.pod" -}}
automountServiceAccountToken: false
# Each variable FLEETPKI_* is a setting, and Kubernetes would add some for every Service of such a name.
enableServiceLinks: false
terminationGracePeriodSeconds: 60
imagePullSecrets: {{- toYaml .root.Values.imagePullSecrets | nindent 2 }}
# By default, each mount would open the keys in a volume to its group.
securityContext:
  {{- $safe := dict "runAsNonRoot" true "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
  {{- toYaml (mergeOverwrite $safe (.values.podSecurityContext | default dict)) | nindent 2 }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $.values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- toYaml .selector | nindent 8 }}
{{- if .values.containers }}
initContainers:
  - restartPolicy: Always
    {{- include "fleetpki.container" . | nindent 4 }}
    # The other containers wait for this, since they need the files that the frontend writes.
    startupProbe: {httpGet: {path: /readyz, port: 9140}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 1800}
  {{- include "fleetpki.besideFrontend" .values.initContainers | nindent 2 }}
containers: {{- include "fleetpki.besideFrontend" .values.containers | nindent 2 }}
{{- else }}
containers:
  - {{- include "fleetpki.container" . | nindent 4 }}
    startupProbe: {httpGet: {path: /healthz, port: 9140}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
{{- end }}
volumes:
  - {name: fleetpki-config, configMap: {name: {{ .name }}}}
  - {name: fleetpki-tmp, emptyDir: {}}
  {{- toYaml (concat .own.volumes .values.volumes) | nindent 2 }}
{{- end }}

{{- define "fleetpki.container" -}}
name: fleetpki
image: {{ quote .image }}
args: [{{ .command }}, --config, /etc/fleetpki/config/config.yaml]
env: {{- toYaml (concat (.own.env | default list) .values.env) | nindent 2 }}
ports:
  {{- range $key, $port := .ports }}
  - {name: {{ $key }}, containerPort: {{ $port }}}
  {{- end }}
  - {name: metrics, containerPort: 9140}
# A server that has lost its database or its authority recovers by itself, so liveness asks only whether it runs.
livenessProbe: {httpGet: {path: /healthz, port: 9140}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, port: 9140}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 2}
resources: {{- toYaml .values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: fleetpki-config, mountPath: /etc/fleetpki/config, readOnly: true}
  - {name: fleetpki-tmp, mountPath: /tmp}
  {{- toYaml (concat .own.volumeMounts .values.volumeMounts) | nindent 2 }}
{{- end }}

{{/* It takes a list of the user's containers, and gives each the volume that it shares with the frontend. */}}
{{- define "fleetpki.besideFrontend" }}
{{- range . }}
{{- $mounts := prepend (.volumeMounts | default list) (dict "name" "fleetpki-shared" "mountPath" "/srv/fleetpki") }}
{{- $safe := dict "securityContext" (dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL"))) }}
{{ toYaml (list (mergeOverwrite $safe . (dict "volumeMounts" $mounts))) }}
{{- end }}
{{- end }}
