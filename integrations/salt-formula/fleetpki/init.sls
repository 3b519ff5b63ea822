{#- Applies each role that the pillar names. #}
{%- from "fleetpki/map.jinja" import demand, roles with context %}
{%- do demand(roles, "", "names no role; give it `authority`, `master` or both, as in pillar.example") %}

include:
{%- for role in roles %}
  - fleetpki.{{ role }}
{%- endfor %}
