import { getCurrentState } from '../../api/conditions.ts';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import { API_VERSION, objectName } from '../../api/v1alpha1/fields.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { assignmentKeys } from '../../store/keys.ts';
import { createTableLostError, readVersion } from '../../tables/meta.ts';
import { loadPath } from '../../tables/sources.ts';
import { type LoadFlags, parseLoadOptions, withFlagHints } from '../load-flags.ts';
import { type PrintFlags, printRows } from '../output.ts';
import {
  openClusterWorkspace,
  openWorkspace,
  readReportedError,
  type TargetFlags,
  withTables,
  type Workspace,
} from '../workspace.ts';

export type PushFlags = TargetFlags & LoadFlags;

export async function pushTable(name: string, path: string, flags: PushFlags): Promise<void> {
  const nameIssue = objectName.safeParse(name).error?.issues[0];
  if (nameIssue) throw new ValidationError('InvalidName', `"${name}" cannot name a DataTable: ${nameIssue.message}.`);
  const options = parseLoadOptions(flags);
  const workspace = await openClusterWorkspace(flags, 'editor');
  const { ANNOTATIONS } = await import('../../kube/cluster.ts');
  const { kube } = workspace;
  const existing = await kube.get<Resource<'DataTable'>>('DataTable', kube.namespace, name);
  if (existing && (!existing.spec.source?.stored || existing.metadata.annotations?.[ANNOTATIONS.publisher])) {
    throw new ValidationError('NameTaken', `DataTable "${name}" comes from a manifest or a job. Use another name.`);
  }

  const { digest, rows } = await withFlagHints(
    withTables(workspace.store, (tables) => loadPath(tables, path, options)),
  );
  const spec = { source: { stored: { digest } } };
  const table = { apiVersion: API_VERSION, kind: 'DataTable', metadata: { namespace: kube.namespace, name }, spec };
  // Any change triggers a reconcile, which a table needs if the operator has just reported its version as missing.
  const metadata = {
    annotations:
      existing && getCurrentState(existing)?.phase !== 'Ready'
        ? { [ANNOTATIONS.reload]: new Date().toISOString() }
        : {},
  };
  await (existing ? kube.mergePatch('DataTable', existing, { metadata, spec }) : kube.create('DataTable', table));
  await workspace.watchUntil('DataTable', name, (pushed) => getCurrentState(pushed)?.phase === 'Ready');
  console.log(`datatable/${name}: ${rows} rows, ${digest}`);
}

/** A table that is not Ready may still name an earlier version, which must not be printed as the current one. */
export async function getReadyVersion(workspace: Workspace, name: string): Promise<TableVersion> {
  const table = await workspace.find('DataTable', name);
  const state = getCurrentState(table);
  const { digest, loading } = table.status ?? {};
  if (state?.phase !== 'Ready') {
    const reportedError = loading ? await readReportedError(workspace.store, assignmentKeys.task(loading)) : undefined;
    const cause = state?.message ?? 'The operator has not seen it yet.';
    throw new ApwaError('NotReady', `DataTable "${name}" is not ready. ${cause}`, reportedError?.detail);
  }
  const version = await readVersion(workspace.store, digest!);
  if (!version) throw createTableLostError(digest!);
  return version;
}

export async function getTable(name: string, flags: TargetFlags & PrintFlags): Promise<void> {
  const workspace = await openWorkspace(flags);
  await printRows(workspace.store, await getReadyVersion(workspace, name), flags);
}

function formatAlignedColumns(lines: (string | number)[][]): string {
  const widths = lines[0]!.map((_, index) => Math.max(...lines.map((line) => String(line[index]).length)));
  return lines
    .map((line) =>
      line
        .map((cell, index) => String(cell).padEnd(widths[index]!))
        .join('  ')
        .trimEnd(),
    )
    .join('\n');
}

export async function describeTable(name: string, flags: TargetFlags & { output?: 'json' }): Promise<void> {
  const workspace = await openWorkspace(flags);
  const version = await getReadyVersion(workspace, name);
  const description = await withTables(workspace.store, (tables) => tables.describe(version));
  if (flags.output) return console.log(JSON.stringify(description, null, 2));
  const { digest, rows, tokens, columns } = description;
  const lines = columns.map(({ length, ...column }) => [
    // A column's name comes from the data, and must not reach the terminal as a control sequence.
    JSON.stringify(column.name).slice(1, -1),
    column.type,
    column.nulls,
    column.distinct,
    `${length.min}/${length.mean}/${length.max}`,
    column.tokens.total,
  ]);
  const header = ['COLUMN', 'TYPE', 'NULLS', 'DISTINCT', 'LENGTH MIN/MEAN/MAX', 'TOKENS'];
  console.log(`${rows} rows, about ${tokens} tokens, ${digest}\n\n${formatAlignedColumns([header, ...lines])}`);
}
