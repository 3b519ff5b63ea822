{{/*
These refuse what values.schema.json cannot: its errors name no fix, and they quote the value, which may be a secret.
*/}}

{{/* It takes the argument of fleetpki.server. */}}
{{- define "fleetpki.checkServer" }}
{{- if or (not (regexMatch ":[^/]+$" .image)) (hasSuffix ":latest" .image) }}
  {{- fail "set image to the one that `make dist` built, with a version's tag or a digest, such as registry.example.com/fleetpki:v1.2.3" }}
{{- end }}
{{- range $key, $_ := .values.settings }}
  {{- if or (hasKey $.config $key) (has $key (list "init" "kms" "dir" "grpc-listen" "key-passphrase-file")) }}
    {{- fail (printf "remove %s.settings.%s, which is the chart's to set; values.yaml lists what you can change" $.path $key) }}
  {{- end }}
{{- end }}
{{- range .values.env }}
  {{- if and (hasKey . "value") (regexMatch "(PASSWORD|PASSPHRASE|_PIN|_STORE|_KMS)$" .name) }}
    {{- fail (printf "%s.env would show %s to all who may read the pod; put it in a Secret, and use valueFrom" $.path .name) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "fleetpki.checkDatabase" }}
{{- if not (regexMatch "^postgres(ql)?://" .url) }}
  {{- fail "set authority.database.url to the database that holds the CA, such as postgres://fleetpki@db.example.com/fleetpki" }}
{{- end }}
{{- if regexMatch "(?i)://[^@]*:[^@]*@|password=" .url }}
  {{- fail "authority.database.url goes into a ConfigMap, so take the password out, and put it in the Secret of authority.database.passwordSecret" }}
{{- end }}
{{- end }}

{{/*
A StatefulSet replaces its pods one at a time, but a new store format needs every old authority stopped first.
This looks at the pods, since those of a StatefulSet that was scaled down may still be running. It goes by an
annotation, since an admission controller may rewrite a pod's image.
*/}}
{{- define "fleetpki.checkUpgrade" }}
{{- if and .Values.authority.replicas (ne .Values.authority.rollingUpgradeTo .Values.image) }}
  {{- $own := printf "^%s-authority-[0-9]+$" (include "fleetpki.name" .) }}
  {{- range (lookup "v1" "Pod" .Release.Namespace "").items }}
    {{- $image := dig "annotations" "fleetpki/image" $.Values.image .metadata }}
    {{- if and (regexMatch $own .metadata.name) (ne $image $.Values.image) }}
      {{- fail (printf "%s still runs %s, and a new store format needs every old authority stopped first; upgrade with authority.replicas=0 and wait until the pods are gone, or set authority.rollingUpgradeTo to the new image if the changelog names no new format" .metadata.name $image) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
