{%- from "fleetpki/map.jinja" import fleetpki with context %}

fleetpki-package:
  pkg.installed:
{%- if fleetpki.package.source %}
    - sources:
      - fleetpki: {{ fleetpki.package.source | yaml_dquote }}
    - refresh: false
{%- else %}
    - name: fleetpki
{%-   if fleetpki.package.version %}
    - version: {{ fleetpki.package.version | yaml_dquote }}
{%-   endif %}
{%- endif %}

fleetpki-unit-script:
  file.managed:
    - name: /usr/local/sbin/fleetpki-unit
    - source: salt://fleetpki/files/fleetpki-unit
    - user: root
    - group: root
    - mode: "0755"
