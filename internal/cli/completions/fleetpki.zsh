#compdef fleetpki
# Completion of fleetpki for zsh. The program itself knows the words.
_fleetpki() {
  local -a found
  found=(${(f)"$("${words[1]}" completion --words -- "${(@)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
  found=("${(@)found/$'\t'/:}")
  if (( ${#found} )); then
    _describe fleetpki found
  else
    _files
  fi
}

# From $fpath this file is the function's body; sourced, it has to register it.
if [[ ${funcstack[1]} == _fleetpki ]]; then
  _fleetpki "$@"
else
  compdef _fleetpki fleetpki
fi
