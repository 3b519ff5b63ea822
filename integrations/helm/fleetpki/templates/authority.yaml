{{/*
The pods hold nothing that must last: the records are in the database, and the keys in a Secret. Since that is
read-only and nothing here passes --init, no pod can make a CA, nor a key that the other authorities would lack.
*/}}
{{- define "fleetpki.authority" }}
env:
  {{- with .database.passwordSecret }}
  - {name: PGPASSWORD, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
  {{- end }}
  {{- if .database.caSecret }}
  - {name: PGSSLROOTCERT, value: /etc/fleetpki/database/ca.crt}
  {{- end }}
  {{- with .passphraseSecret }}
  - {name: FLEETPKI_KEY_PASSPHRASE, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: passphrase}}}
  {{- end }}
volumeMounts:
  - {name: fleetpki-data, mountPath: /var/lib/fleetpki}
  - {name: fleetpki-keys, mountPath: /var/lib/fleetpki/keys, readOnly: true}
  {{- if .database.caSecret }}
  - {name: fleetpki-database, mountPath: /etc/fleetpki/database, readOnly: true}
  {{- end }}
volumes:
  - {name: fleetpki-data, emptyDir: {}}
  - {name: fleetpki-keys, secret: {secretName: {{ quote .keysSecret }}, defaultMode: 0440}}
  {{- with .database.caSecret }}
  - {name: fleetpki-database, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
  {{- end }}
{{- end }}

{{- with .Values.authority }}
{{- if .enabled }}
{{- include "fleetpki.checkDatabase" .database }}
{{- include "fleetpki.checkUpgrade" $ }}
{{- $service := printf "%s-authority" (include "fleetpki.name" $) }}
{{- $inNamespace := printf "%s.%s" $service $.Release.Namespace }}
{{- $names := concat (list $service $inNamespace (print $inNamespace ".svc")) .names }}
{{- include "fleetpki.server" (dict
  "root" $ "component" "authority" "path" "authority" "values" . "command" "serve"
  "config" (dict "store" .database.url "name" $names "listen" ":8140" "stop-delay" "5s")
  "ports" (dict "puppet" 8140 "grpc" 8141)
  "own" (include "fleetpki.authority" . | fromYaml)) }}
{{- end }}
{{- end }}
