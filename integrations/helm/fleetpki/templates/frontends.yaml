{{/*
A frontend's directory is a claim, since it holds the certificate that the token was spent on. So is the shared
volume, with the compiler's or master's key. A frontend that has joined starts without the token's Secret.
*/}}
{{- define "fleetpki.frontend" }}
volumeMounts:
  - {name: fleetpki-data, mountPath: /var/lib/fleetpki-frontend}
  - {name: fleetpki-shared, mountPath: /srv/fleetpki}
  - {name: fleetpki-token, mountPath: /etc/fleetpki/token, readOnly: true}
volumes:
  - {name: fleetpki-token, secret: {secretName: {{ quote .tokenSecret }}, optional: true, defaultMode: 0440}}
{{- end }}

{{- range $name, $given := .Values.frontends }}
{{- $values := mergeOverwrite (deepCopy $.Values.frontendDefaults) $given }}
{{- $path := print "frontends." $name }}
{{- if not $values.tokenSecret }}
  {{- fail (printf "set %s.tokenSecret to the Secret whose key \"token\" comes from `fleetpki token create --role frontend`" $path) }}
{{- end }}
{{- if and $values.initContainers (not $values.containers) }}
  {{- fail (printf "%s has initContainers but no containers; add the compiler or master that they are for" $path) }}
{{- end }}
{{- $config := dict "token-file" "/etc/fleetpki/token/token" }}
{{- if not $values.settings.authority }}
  {{- if not $.Values.authority.enabled }}
    {{- fail (printf "this release has no authority, so set %s.settings.authority to the HOST:PORT of one" $path) }}
  {{- end }}
  {{- $_ := set $config "authority" (printf "%s-authority:8141" (include "fleetpki.name" $)) }}
{{- end }}
{{- /* A sidecar is stopped last, when its pod has long left the Service. */}}
{{- if not $values.containers }}{{ $_ := set $config "stop-delay" "5s" }}{{ end }}
{{- $ports := dict }}
{{- $listen := dig "listen" ":8140" $values.settings }}
{{- if not (kindIs "string" $listen) }}
  {{- fail (printf "write %s.settings.listen in quotes, as \"off\" or \":8142\"" $path) }}
{{- else if ne $listen "off" }}
  {{- $_ := set $ports "puppet" (splitList ":" $listen | last | int) }}
{{- end }}
{{- include "fleetpki.server" (dict
  "root" $ "component" $name "path" $path "values" $values "command" "frontend" "config" $config "ports" $ports
  "own" (include "fleetpki.frontend" $values | fromYaml) "claims" (list "fleetpki-data" "fleetpki-shared")) }}
{{- end }}
