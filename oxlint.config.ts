import { defineConfig, type OxlintOverride } from 'oxlint';

/** The entries of operator/, from the top layer down. An entry may import only from later rows. */
const LAYERS = [
  ['cli'],
  ['index.ts'],
  ['pods'],
  ['local'],
  ['dashboard', 'serving'],
  ['controllers'],
  ['server'],
  ['state'],
  ['create-run.ts'],
  ['planner'],
  ['optimizer'],
  ['engine'],
  ['agents'],
  ['limits'],
  ['llm'],
  ['json-schema'],
  ['tables'],
  ['store', 'kube'],
  ['api'],
  ['common'],
];
/** The engine and everything that runs user code work without Kubernetes. */
const KUBERNETES_CLIENTS = ['cli', 'pods', 'controllers', 'server', 'state', 'kube'];

function restrictImports(entry: string, layerIndex: number): OxlintOverride {
  const forbidden = [...LAYERS.slice(0, layerIndex + 1).flat(), 'testing'].filter((other) => other !== entry);
  if (!KUBERNETES_CLIENTS.includes(entry)) forbidden.push('kube');
  const isFile = entry.endsWith('.ts');
  const pattern = {
    regex: `^${isFile ? '\\./' : '(\\.\\./)+'}(${forbidden.map((other) => RegExp.escape(other)).join('|')})(/|$)`,
    message: 'Imports point down the layers: see docs/architecture.md.',
  };
  return {
    files: [`operator/${entry}${isFile ? '' : '/**'}`],
    rules: { 'no-restricted-imports': ['error', { patterns: [pattern] }] },
  };
}

export default defineConfig({
  plugins: ['typescript', 'unicorn', 'oxc', 'import'],
  categories: { correctness: 'error' },
  rules: { 'import/no-cycle': 'error', eqeqeq: ['error', 'smart'], 'typescript/no-misused-promises': 'error' },
  overrides: [
    {
      files: ['operator/**/*.ts', 'hack/**/*.ts', 'bench/**/*.ts'],
      rules: {
        'typescript/explicit-function-return-type': ['error', { allowExpressions: true }],
        'typescript/no-explicit-any': 'error',
      },
    },
    ...LAYERS.flatMap((entries, layerIndex) => entries.map((entry) => restrictImports(entry, layerIndex))),
    {
      files: ['**/*.test.ts', 'operator/testing/**'],
      rules: {
        'typescript/explicit-function-return-type': 'off',
        'typescript/no-explicit-any': 'off',
        'typescript/no-base-to-string': 'off',
        'typescript/no-misused-spread': 'off',
        'no-restricted-imports': [
          'error',
          {
            patterns: [{ regex: '^(\\.\\./)+e2e/', message: 'Unit tests take their fixtures from operator/testing/.' }],
          },
        ],
      },
    },
  ],
});
