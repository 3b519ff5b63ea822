package cli

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/test/support/manualtest"
)

var (
	codeSpan = regexp.MustCompile("`([^`]+)`")
	quoted   = regexp.MustCompile(`'[^']*'|"[^"]*"`)
	// invocation matches fleetpki where a shell would run it, up to a comment, a redirection or the next command.
	invocation  = regexp.MustCompile(`(?:^|[|;&(] *)(?:\$ |\w+=\S* |sudo (?:-u \S+ )?)*(?:\S*/)?fleetpki ([^#<>|;&)]*)`)
	commandWord = regexp.MustCompile(`^[a-z][a-z-]*$`)

	link     = regexp.MustCompile(`\]\(([^):]+)\)`)
	heading  = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInURL = regexp.MustCompile(`[^\pL\pN _-]`)
)

func manualPages(t *testing.T) map[string]manualtest.Page {
	t.Helper()
	pages := map[string]manualtest.Page{}
	for _, pattern := range []string{"../../*.md", "../../docs/*.md"} {
		paths, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.NotEmpty(t, paths)
		for _, path := range paths {
			pages[path], err = manualtest.Read(path)
			require.NoError(t, err)
		}
	}
	return pages
}

// checkInvocations holds each use of fleetpki in a line against the command tree.
func checkInvocations(line string) error {
	for _, match := range invocation.FindAllStringSubmatch(quoted.ReplaceAllString(line, "VALUE"), -1) {
		if err := checkWords(rootCommand(), strings.Fields(match[1])); err != nil {
			return err
		}
	}
	return nil
}

func checkWords(command *cli.Command, words []string) error {
	for i, word := range words {
		flag, isFlag := strings.CutPrefix(word, "--")
		flag, _, _ = strings.Cut(flag, "=")
		switch {
		case command.Name == "salt-key":
			// With --help it checks all its options, and does nothing else.
			return cmdline.Run(context.Background(), rootCommand(), append([]string{command.Name, "--help"}, words...), io.Discard, io.Discard)
		case word == "--":
			return nil
		case isFlag && flag != "help" && !slices.ContainsFunc(command.Flags, func(f cli.Flag) bool { return slices.Contains(f.Names(), flag) }):
			return fmt.Errorf("%s has no flag --%s", command.Name, flag)
		case command.Command(word) != nil:
			return checkWords(command.Command(word), words[i+1:])
		case command.Action == nil && commandWord.MatchString(word):
			return fmt.Errorf("%s has no command %s", command.Name, word)
		}
	}
	return nil
}

func TestCheckInvocationsFindsMistakes(t *testing.T) {
	for line, want := range map[string]string{
		"fleetpki sing web1":                               "no command sing",
		"bin/fleetpki token make --role admin":             "no command make",
		"cd /tmp && fleetpki sign 'a|b' --certname=web1":   "no flag --certname",
		"sudo -u fleetpki fleetpki ca rotate retire --ttl": "no flag --ttl",
		"fleetpki salt-key --nonsense":                     "--nonsense",
	} {
		assert.ErrorContains(t, checkInvocations(line), want, line)
	}
}

func TestManualNamesRealCommandsAndFlags(t *testing.T) {
	for path, page := range manualPages(t) {
		var lines []string
		for _, span := range codeSpan.FindAllStringSubmatch(page.Prose, -1) {
			lines = append(lines, strings.Join(strings.Fields(span[1]), " "))
		}
		for _, block := range page.Blocks {
			lines = append(lines, block.Lines...)
		}
		for _, line := range lines {
			assert.NoError(t, checkInvocations(line), "%s: %s", path, line)
		}
	}
}

func TestManualLinksResolve(t *testing.T) {
	pages := manualPages(t)
	for path, page := range pages {
		for _, match := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(page.Prose, ""), -1) {
			file, anchor, _ := strings.Cut(match[1], "#")
			target := path
			if file != "" {
				target = filepath.Join(filepath.Dir(path), file)
			}
			if _, err := os.Stat(target); assert.NoError(t, err, path) && anchor != "" {
				assert.Contains(t, anchors(pages[target]), anchor, "%s links to %s", path, match[1])
			}
		}
	}
}

// Comments, messages, alert rules and packaging name pages by their path from the project's root.
func TestPagesThatTheSourceNamesExist(t *testing.T) {
	pages, mentions := manualPages(t), 0
	mention := regexp.MustCompile(`\b(docs/[\w-]+\.md)(?:#([\w-]+))?`)
	require.NoError(t, filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && slices.Contains([]string{".git", ".run", ".tools", "bin", "dist"}, entry.Name()) {
			return fs.SkipDir
		}
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		text, err := os.ReadFile(path)
		if !bytes.Contains(text, []byte("docs/")) {
			return err
		}
		for _, match := range mention.FindAllStringSubmatch(string(text), -1) {
			mentions++
			page, exists := pages[filepath.Join("../..", match[1])]
			assert.True(t, exists && (match[2] == "" || slices.Contains(anchors(page), match[2])), "%s names %s", path, match[0])
		}
		return err
	}))
	assert.Positive(t, mentions)
}

func anchors(page manualtest.Page) (all []string) {
	for _, match := range heading.FindAllStringSubmatch(page.Prose, -1) {
		all = append(all, strings.ReplaceAll(notInURL.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return all
}

func TestReadmeListsEveryPage(t *testing.T) {
	pages := manualPages(t)
	readme := pages[filepath.FromSlash("../../README.md")].Prose
	for path := range pages {
		if filepath.Base(filepath.Dir(path)) == "docs" {
			assert.Contains(t, readme, "docs/"+filepath.Base(path), "add %s to the README's table", path)
		}
	}
}

func TestTheArchitectureMatchesTheFolders(t *testing.T) {
	page, err := os.ReadFile("../../docs/architecture.md")
	require.NoError(t, err)
	folders := func(parent string) (names []string) {
		entries, err := os.ReadDir(filepath.Join("../..", parent))
		require.NoError(t, err)
		for _, entry := range entries {
			if entry.IsDir() && entry.Name() != "testdata" && entry.Name() != "completions" {
				names = append(names, entry.Name())
			}
		}
		return names
	}
	var layers []string
	for _, row := range regexp.MustCompile("(?m)^\\| `([a-z/]+)` \\|.*\\|(.*)\\|$").FindAllStringSubmatch(string(page), -1) {
		var listed []string
		for _, name := range codeSpan.FindAllStringSubmatch(row[2], -1) {
			listed = append(listed, name[1])
		}
		assert.ElementsMatch(t, folders(row[1]), listed, row[1])
		if layer, ok := strings.CutPrefix(row[1], "internal/"); ok {
			layers = append(layers, layer)
		}
	}
	assert.ElementsMatch(t, folders("internal"), layers)
}
