import { basename } from 'node:path';
import { ValidationError } from '../../api/errors.ts';
import { API_VERSION, objectName } from '../../api/v1alpha1/fields.ts';
import { computeMaxImageTokens } from '../../llm/messages.ts';
import { isBinary } from '../../tables/cells.ts';
import { MAX_IMAGE_SIDE } from '../../tables/images/cell.ts';
import { loadPath } from '../../tables/sources.ts';
import { formatLoadFlags, type LoadFlags, parseLoadOptions, withFlagHints } from '../load-flags.ts';
import { formatManifests } from '../output.ts';
import { withTables } from '../workspace.ts';

export interface InitFlags extends LoadFlags {
  baseUrl: string;
  model: string;
  modelName: string;
  only?: 'model' | 'job';
}

const MAX_OUTPUT_TOKENS = 512;
const PROMPT_OVERHEAD_TOKENS = 200;
// A cell can hold a list of images, so its length gives their count.
const IMAGE_CELL_LENGTH = 140;
const IMAGE_TOKENS = computeMaxImageTokens({ width: MAX_IMAGE_SIDE, height: MAX_IMAGE_SIDE });

function createManifest(kind: string, name: string, spec: object): object {
  return { apiVersion: API_VERSION, kind, metadata: { name }, spec };
}

function formatModel({ modelName, baseUrl, model }: InitFlags): string {
  const manifest = createManifest('Model', modelName, {
    baseURL: baseUrl,
    model,
    apiKeySecretRef: { name: 'llm', key: 'apiKey', optional: true },
    parameters: { temperature: 0, max_tokens: MAX_OUTPUT_TOKENS },
  });
  return `# In a cluster, the role apwa-integrator applies the Model. --only model prints it alone.\n${formatManifests([manifest])}`;
}

/** Formats a job over the file's longest text column, with a budget that fits its size. */
async function formatJob(path: string, flags: InitFlags): Promise<string> {
  const { rows, columns } = await withTables(undefined, async (tables) =>
    tables.describe(await withFlagHints(loadPath(tables, path, parseLoadOptions(flags)))),
  );
  const imageColumn = flags.images ? columns.find((column) => column.name === 'image') : undefined;
  const [textColumn] = columns
    .filter((column) => !isBinary(column) && column !== imageColumn)
    .toSorted((a, b) => b.tokens.total - a.tokens.total);
  if (!textColumn) throw new ValidationError('EmptyFile', `${path} has no text column.`);
  const name =
    basename(path)
      .toLowerCase()
      .replace(/\..*/, '')
      .replace(/[^a-z0-9]+/g, '-')
      .slice(0, 40)
      .replace(/^-|-$/g, '') || 'data';
  const placeholder =
    /^[a-z_]\w*$/i.test(textColumn.name) && !/^(nil|null|true|false|empty|blank)$/.test(textColumn.name)
      ? textColumn.name
      : `[${JSON.stringify(textColumn.name)}]`;
  let field = 'summary';
  while (columns.some((column) => column.name.toLowerCase() === field)) field = `new_${field}`;
  const files = flags.only ? '-f model.yaml -f job.yaml' : '-f job.yaml';
  const instructions = [
    `# Edit the ${flags.only ? '' : 'Model and the '}prompt. Then save this as job.yaml and try a few rows:`,
    `#   apwa run ${files} --table ${name}=${JSON.stringify(path)}${formatLoadFlags(flags)} --sample 5`,
    '# For a key, add --secret llm/apiKey=OPENAI_API_KEY. For every row, put --out results in place of --sample.',
  ];
  const manifests = formatManifests([
    createManifest('SubtaskTemplate', name, {
      model: flags.modelName,
      system: 'Summarize the text in one sentence.',
      prompt: `{{ ${placeholder} }}`,
      ...(imageColumn && { attachments: [imageColumn.name] }),
      output: { schema: { type: 'object', required: [field], properties: { [field]: { type: 'string' } } } },
    }),
    createManifest('AgentJob', name, {
      steps: [{ name: 'answer', template: name, forEach: name }],
      outputs: [{ name: `${name}-results`, contract: { rowsMatch: name } }],
      budget: {
        tokens:
          2 * textColumn.tokens.total +
          4 * textColumn.tokens.max +
          (imageColumn ? Math.ceil(imageColumn.length.mean / IMAGE_CELL_LENGTH) * (rows + 1) * IMAGE_TOKENS : 0) +
          (rows + 1) * (MAX_OUTPUT_TOKENS + PROMPT_OVERHEAD_TOKENS),
      },
    }),
  ]);
  return [
    ...instructions,
    ...(flags.only ? [] : [`${formatModel(flags)}---`]),
    '# In a cluster, the role apwa-editor applies the template and the job. --only job prints them alone.',
    manifests,
  ].join('\n');
}

export async function printInitialJob(path: string, flags: InitFlags): Promise<void> {
  if (!objectName.safeParse(flags.modelName).success) {
    throw new ValidationError('InvalidFlag', '--model-name must be a Kubernetes object name, such as small.');
  }
  process.stdout.write(flags.only === 'model' ? formatModel(flags) : await formatJob(path, flags));
}
