package admission

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// doors lists every function that mentions a means of signing a host, or of storing a host or a Salt key.
// A new way in belongs behind the Gate. Add to this list only what admits nobody, and say why.
var doors = map[string][]string{
	"ca.Node":  {"signer.SignHost", "signer.Sign"}, // The second refuses it.
	"SignHost": {"admission.Sign"},
	"Issue": {
		"signer.sign",
		"peerid.Link", // An old CA vouches for its successor.
	},
	"PutHost": {
		"admission.Commit",
		"admission.hold",
		"admission.FinishRekey", // The gate has admitted the certificate that waited.
		// These drop or revoke.
		"authority.rejectHost", "authority.revokeHost", "state.FreeHost", "state.certificate", "hierarchy.revokeUnder", "recovery.revokeAgain",
		// These record what was decided elsewhere.
		"recovery.putOnRecord", "offline.putHost", "offline.mergeRequest",
	},
	"PutMinion": {
		"admission.putKeys",
		"state.CloseLoss", // It writes the record again as it is.
		// These record what was decided elsewhere.
		"authority.importMinion", "recovery.putLostKey", "recovery.RejectLostKey",
	},
	"putLostKey": {"recovery.settle", "recovery.holdKey", "recovery.RejectLostKey"},
}

func TestNothingElseSignsAHostOrAcceptsAKey(t *testing.T) {
	found := map[string][]string{}
	for _, root := range []string{"../../../cmd", "../../../internal", "../../../proxy"} {
		require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
			if err == nil {
				noteMentions(file, found)
			}
			return err
		}))
	}
	for name, allowed := range doors {
		assert.ElementsMatch(t, allowed, found[name], "the functions that use %s", name)
	}
}

func noteMentions(file *ast.File, found map[string][]string) {
	for _, declaration := range file.Decls {
		user, code := file.Name.Name+", outside a function", ast.Node(declaration)
		if function, ok := declaration.(*ast.FuncDecl); ok {
			user, code = file.Name.Name+"."+function.Name.Name, function.Body
		}
		ast.Inspect(code, func(n ast.Node) bool {
			var name string
			switch n := n.(type) {
			case *ast.Ident:
				name = n.Name
			case *ast.SelectorExpr:
				name = types.ExprString(n)
			}
			if doors[name] != nil && !slices.Contains(found[name], user) {
				found[name] = append(found[name], user)
			}
			return true
		})
	}
}
