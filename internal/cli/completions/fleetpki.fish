# Completion of fleetpki for fish. The program itself knows the words.
function __fleetpki_words
    set -l before (commandline -opc)
    set -l typed (commandline -ct)
    set -e before[1]
    fleetpki completion --words -- $before "$typed" 2>/dev/null | string match -r '.+'
end
complete -c fleetpki -f -n '__fleetpki_words >/dev/null' -a '(__fleetpki_words)'
