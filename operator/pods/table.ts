import { MOUNTS, type PodReport, type TableTask } from '../api/internal/protocol.ts';
import { exportTable } from '../tables/export.ts';
import { loadTable, type SourceAccess } from '../tables/sources.ts';
import { Tables } from '../tables/tables.ts';
import {
  buildErrorReport,
  createScratchDirectory,
  operatorClient,
  readAssignment,
  readSecret,
  store,
} from './runtime.ts';

const sourceAccess: SourceAccess = {
  readSecret,
  mountConfigMap: async () => MOUNTS.configMap,
  mountVolume: async () => MOUNTS.volume,
};

async function executeTask(tables: Tables, task: TableTask): Promise<PodReport> {
  if ('load' in task) {
    const report: PodReport = {};
    tables.onOmissions = (omissions) => (report.omissions = omissions);
    report.table = await loadTable(tables, task.load, task.inputs, sourceAccess);
    return report;
  }
  await exportTable(tables, task.table, task.export, sourceAccess);
  return {};
}

export async function runTableTask(): Promise<void> {
  // As a container's first process, Node has no default action for this signal.
  process.once('SIGTERM', () => process.exit(143));
  const task = await readAssignment<TableTask>();
  const tables = new Tables(store, await createScratchDirectory());
  await operatorClient.requestJson('POST', 'report', await executeTask(tables, task).catch(buildErrorReport));
}
