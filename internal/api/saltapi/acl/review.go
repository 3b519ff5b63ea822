package acl

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

var (
	// shellFunctions are those of cmd.* that run what the caller says.
	shellFunctions = strings.Fields(`cmd.run cmd.run_all cmd.run_bg cmd.run_chroot cmd.run_stderr
		cmd.run_stdout cmd.retcode cmd.shell cmd.script cmd.script_retcode cmd.exec_code
		cmd.exec_code_all cmd.powershell cmd.powershell_all`)

	// indirectShells are well-known functions that lead to a shell in one more step.
	indirectShells = map[lowstate.Client][]string{
		lowstate.Local:  {"state.single", "state.high", "state.template_str", "file.write", "cron.set_job", "schedule.add"},
		lowstate.Runner: {"salt.execute", "salt.cmd", "state.orchestrate_single", "state.orchestrate_high"},
		lowstate.Wheel:  {"config.apply", "config.update_config", "file_roots.write", "pillar_roots.write"},
	}

	// commonFunctions serve only to recognise a name that was cut short.
	commonFunctions = strings.Fields(`test.ping test.echo test.arg test.version test.versions
		grains.get grains.item grains.items pillar.get pillar.item pillar.items
		state.apply state.sls state.high state.highstate state.show_sls state.orch state.orchestrate
		pkg.install pkg.list_pkgs pkg.version pkg.upgrade service.start service.stop service.restart
		service.status service.get_all saltutil.sync_all saltutil.refresh_pillar saltutil.find_job
		jobs.list_job jobs.list_jobs jobs.lookup_jid jobs.active manage.up manage.status
		key.list key.list_all key.accept key.reject key.delete key.finger key.gen key.print`)

	// Such as "pkg.", "pkg.list_" and the glob "pkg*".
	openFunction = regexp.MustCompile(`(?:[._]|\w\*)$`)
	// Such as "/srv/", "web-", "web*" and "^web".
	openArgument = regexp.MustCompile(`(?:[/_-]|\\\.|[\w/-]\*)$|^\^.*\w$`)

	// unlikelyIDs are ids that nobody would choose. A scope that takes them all
	// takes whatever it does not exclude, which may be every minion.
	unlikelyIDs = []string{"qzx7", "kv9-jw.xq.invalid"}
)

func (l *loader) warn(node *yaml.Node, format string, args ...any) {
	warning := fmt.Sprintf("line %d: ", node.Line) + fmt.Sprintf(format, args...)
	if !l.warned[warning] {
		l.warned[warning] = true
		l.warnings = append(l.warnings, warning)
	}
}

// review refuses or warns about a rule. It tries the rule on names instead of
// reading its text, so the spelling does not matter.
func (l *loader) review(r rule, node *yaml.Node) error {
	if r.pattern != nil && looksLikePrefix(r, node.Value) {
		l.warn(node, "rule %q looks written to match the start of a name, but must match all of it; write the whole name, or end it with .*", node.Value)
	}
	if l.allowUnsafe || r.scope != nil && len(r.scope.expand(unlikelyIDs)) < len(unlikelyIDs) {
		return nil
	}
	// Argument limits make no difference: a pattern that looks narrow may still let a shell run anything.
	if function, ok := r.firstNamed(lowstate.Local, shellFunctions); ok {
		return errorAt(node, "rule %q grants %s on every minion, which is a root shell on the whole fleet; name other functions or a narrower scope, or set allow_unsafe_rules: true", node.Value, function)
	}
	for _, client := range r.clients {
		if function, ok := r.firstNamed(client, indirectShells[client]); ok {
			l.warn(node, "rule %q grants the %s function %s, which can be used to run any command; list only the functions that are needed", node.Value, client, function)
		}
	}
	return nil
}

func (r rule) firstNamed(client lowstate.Client, functions []string) (string, bool) {
	for _, function := range functions {
		if r.names(client, function) {
			return function, true
		}
	}
	return "", false
}

func looksLikePrefix(r rule, text string) bool {
	if _, whole := r.firstNamed(r.clients[0], commonFunctions); whole || strings.HasSuffix(text, "$") {
		return false
	}
	if openFunction.MatchString(text) || r.module == "" && !strings.Contains(text, ".") {
		return true
	}
	literal := strings.TrimPrefix(strings.ReplaceAll(text, `\.`, "."), "^")
	return slices.ContainsFunc(commonFunctions, func(function string) bool {
		subject, ok := r.subject(r.clients[0], function)
		return ok && strings.HasPrefix(subject, literal)
	})
}

func (l *loader) reviewArgument(node *yaml.Node) {
	if openArgument.MatchString(node.Value) {
		l.warn(node, "limit %q looks written to match the start of a value, but must match all of it; end it with .* to allow more, or with $ to keep it", node.Value)
	}
}

func (l *loader) reviewHolder(name *yaml.Node) {
	if name.Value != everyoneElse && strings.ContainsAny(name.Value, "*?[") {
		l.warn(name, "%q is a name, not a pattern; list each user, or use a group such as 'ops%%'", name.Value)
	}
}
