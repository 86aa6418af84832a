import { validateTemplate } from '../../agents/compiled-template.ts';
import { Condition, Prompt } from '../../agents/liquid/prompt.ts';
import { sortTopologically } from '../../agents/workflow/dag.ts';
import { ValidationError } from '../../api/errors.ts';
import type { Kind, Resource } from '../../api/v1alpha1/kinds.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import { getNextTick } from '../../controllers/job/run-policy.ts';
import { Pipeline } from '../../engine/pipeline/pipeline.ts';
import type { SubtaskResolver } from '../../engine/resolver.ts';
import { buildControls, createRunSnapshot, listJobInputs, resolveSpecs } from '../../engine/snapshot.ts';
import { Schema } from '../../json-schema/schema.ts';
import type { Manifests } from '../../local/manifests.ts';
import { listReferencedTables } from '../../tables/query-syntax.ts';
import type { Tables } from '../../tables/tables.ts';
import { readManifestFiles } from '../input.ts';
import { withTables } from '../workspace.ts';

/** Checks the job as far as its inputs are among the manifests, and returns those that are not. */
async function validateJob(
  { metadata, spec }: Resource<'AgentJob'>,
  manifests: Manifests,
  tables: Tables,
): Promise<string[]> {
  getNextTick(spec, new Date());
  for (const { name, contract } of spec.outputs)
    if (contract?.schema) new Schema(contract.schema, `output "${name}"`).findMismatch({});
  const names = await listJobInputs(spec);
  const unavailable: string[] = [];
  const specs = resolveSpecs(
    names,
    (kind, name) => manifests.get(kind, name) ?? void unavailable.push(`${kind} ${name}`),
  );
  buildControls(spec, specs.models);
  const versions: Record<string, TableVersion> = {};
  for (const name of names.tables) {
    const table = manifests.get('DataTable', name)?.spec;
    if (table?.source?.inline) versions[name] = await tables.loadRows(table.source.inline as Row[], table.columns);
    else unavailable.push(`the columns of ${name}`);
  }
  if (unavailable.length || spec.task) return unavailable;
  // Preparing binds every step and contract, and does not call the resolver.
  await Pipeline.prepare(createRunSnapshot(metadata.name, '', spec, { ...specs, tables: versions }), {
    tables,
    resolver: {} as SubtaskResolver,
  });
  return [];
}

async function validateObject(object: Resource<Kind>, manifests: Manifests, tables: Tables): Promise<string[]> {
  const narrowTo = <K extends Kind>(kind: K): Resource<K> | undefined =>
    object.kind === kind ? (object as Resource<K>) : undefined;
  const [job, template, graph, table] = [
    narrowTo('AgentJob'),
    narrowTo('SubtaskTemplate')?.spec,
    narrowTo('WorkflowGraph')?.spec,
    narrowTo('DataTable')?.spec,
  ];
  const liquid = {
    query: graph?.optimize?.query,
    expected: graph?.optimize?.score.expected,
  };
  for (const [field, source] of Object.entries(liquid)) if (source) new Prompt(source, field).listRowFields();
  if (template) validateTemplate(template, 'the template');
  const pass = graph?.optimize?.score.pass;
  if (pass) new Condition(pass, 'pass').listRowFields();
  if (graph) sortTopologically(graph, graph.agents);
  if (table?.derive) await listReferencedTables(table.derive.sql);
  return job ? validateJob(job, manifests, tables) : [];
}

/** Finds every error that needs no cluster, data source or model request. */
export async function validateManifests({ filename }: { filename: string[] }): Promise<void> {
  const manifests = await readManifestFiles(filename);
  const objects = manifests.list();
  if (!objects.length) throw new ValidationError('NothingToRun', 'The manifests contain no apwa object.');
  const errors: string[] = [];
  await withTables(undefined, async (tables) => {
    for (const object of objects) {
      try {
        const unavailable = await validateObject(object, manifests, tables);
        if (unavailable.length)
          console.log(
            `${manifests.getSourceLocation(object)}: not checked against ${[...new Set(unavailable)].join(', ')}.`,
          );
      } catch (error) {
        if (!(error instanceof ValidationError)) throw error;
        errors.push(`${manifests.getSourceLocation(object)}: ${error.message}`);
      }
    }
  });
  if (errors.length) throw new ValidationError('InvalidManifest', errors.join('\n'));
  console.log(`${objects.length} ${objects.length === 1 ? 'object is' : 'objects are'} valid.`);
}
