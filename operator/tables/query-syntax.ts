import { ValidationError } from '../api/errors.ts';
import { parseExact } from '../common/json.ts';
import { Database } from './database.ts';
import { quoteIdentifier, quoteLiteral } from './sql.ts';

/** The parts of DuckDB's syntax tree that are read here. */
export interface SyntaxNode {
  type?: string;
  class?: string;
  alias?: string;
  table_name?: string;
  function_name?: string;
  cte_name?: string;
  function?: SyntaxNode;
  cte_map?: { map: { key: string; value: SyntaxNode }[] };
  from_table?: SyntaxNode;
  select_list?: SyntaxNode[];
  left?: SyntaxNode;
  right?: SyntaxNode;
  join_type?: string;
  group_expressions?: SyntaxNode[];
  aggregate_handling?: string;
  modifiers?: SyntaxNode[];
  orders?: SyntaxNode[];
  with_ordinality?: string;
  relation_name?: string;
  exclude_list?: string[];
  rename_list?: unknown[];
  columns?: boolean;
  column_names?: string[];
  column_name_alias?: string[];
  aliases?: string[];
  using_columns?: string[];
  ref_type?: string;
  distinct_on_targets?: SyntaxNode[];
  expression?: SyntaxNode;
  expr?: SyntaxNode;
}

type ParseResult =
  { error: true; error_type: string; error_message: string } | { error: false; statements: SyntaxNode[] };

// The allowed table functions. Others can read files, run SQL from a string or change the database.
const TABLE_FUNCTIONS = ['unnest', 'range', 'generate_series', 'json_each', 'json_tree'];

let parser: Promise<Database> | undefined;

async function callSqlFunction(name: string, argument: string): Promise<string> {
  parser ??= Database.open({ threads: '1', enable_external_access: 'false' });
  const [[text] = []] = await (await parser).queryRows(`SELECT ${name}(${quoteLiteral(argument)})`);
  return text as string;
}

export function createInvalidSqlError(message: string): ValidationError {
  return new ValidationError('InvalidSQL', `The SQL is not valid: ${message}`);
}

export async function parseSelect(sql: string): Promise<SyntaxNode> {
  if (sql.includes('\0')) throw createInvalidSqlError('it holds a NUL character.');
  const parsed = parseExact(await callSqlFunction('json_serialize_sql', sql)) as unknown as ParseResult;
  if (parsed.error && parsed.error_type === 'parser') {
    const hint = parsed.error_message.endsWith('"-"') ? ' Put a name that has a hyphen in double quotes.' : '';
    throw createInvalidSqlError(`${parsed.error_message}.${hint}`);
  }
  if (parsed.error || parsed.statements.length !== 1) throw createInvalidSqlError('it must be exactly one SELECT.');
  return parsed.statements[0]!;
}

function printSelect(statement: SyntaxNode): Promise<string> {
  return callSqlFunction('json_deserialize_sql', JSON.stringify({ error: false, statements: [statement] }));
}

/** Yields every node, with the lowercase names of the CTEs in its scope. */
export function* walkSyntax(value: unknown, outerCtes: string[] = []): Generator<[SyntaxNode, string[]]> {
  if (value === null || typeof value !== 'object') return;
  const { cte_map: definitions, ...rest } = value as SyntaxNode;
  let ctes = rest.cte_name ? [...outerCtes, rest.cte_name.toLowerCase()] : outerCtes;
  for (const { key, value: body } of definitions?.map ?? []) {
    yield* walkSyntax(body, ctes);
    ctes = [...ctes, key.toLowerCase()];
  }
  yield [value, ctes];
  for (const child of Object.values(rest)) yield* walkSyntax(child, ctes);
}

function isInputTable(node: SyntaxNode, ctes: string[]): boolean {
  return node.type === 'BASE_TABLE' && !ctes.includes(node.table_name!.toLowerCase());
}

export function collectTableNames(statement: SyntaxNode): string[] {
  const names = new Set<string>();
  for (const [node, ctes] of walkSyntax(statement)) {
    if (isInputTable(node, ctes)) names.add(node.table_name!);
    if (node.type === 'SHOW_REF') throw createInvalidSqlError('it must be exactly one SELECT.');
    if (node.type === 'TABLE_FUNCTION' && !TABLE_FUNCTIONS.includes(node.function?.function_name ?? '')) {
      throw createInvalidSqlError(`a query can read only its input tables and ${TABLE_FUNCTIONS.join(', ')}.`);
    }
  }
  return [...names];
}

/** The table names in `sql`, in their original case. The query is parsed and never run. */
export async function listReferencedTables(sql: string): Promise<string[]> {
  return collectTableNames(await parseSelect(sql));
}

/** Adds a row number to a table function, whose rows a join would reverse, and excludes it from `*`. */
function addOrdinality(tableFunction: SyntaxNode, select: SyntaxNode): string[] {
  const name = tableFunction.function!.function_name!;
  if (name.startsWith('json_')) return [`${quoteIdentifier(tableFunction.alias || name)}.id`];
  if (tableFunction.with_ordinality !== 'WITHOUT_ORDINALITY') return [];
  tableFunction.with_ordinality = 'WITH_ORDINALITY';
  for (const item of select.select_list!) {
    if (item.class === 'STAR' && ['', tableFunction.alias].includes(item.relation_name))
      item.exclude_list!.push('ordinality');
  }
  return [tableFunction.alias ? `${quoteIdentifier(tableFunction.alias)}.ordinality` : 'ordinality'];
}

function listRowIds(from: SyntaxNode, select: SyntaxNode, ctes: string[]): string[] {
  if (isInputTable(from, ctes)) return [`${quoteIdentifier(from.alias || from.table_name!)}.rowid`];
  if (from.type !== 'JOIN') return [];
  const left = listRowIds(from.left!, select, ctes);
  if (left.length === 0 || from.join_type === 'SEMI' || from.join_type === 'ANTI') return left;
  const right = from.right!;
  return [
    ...left,
    ...(right.type === 'TABLE_FUNCTION' ? addOrdinality(right, select) : listRowIds(right, select, ctes)),
  ];
}

function containsNode(tree: unknown, predicate: (node: SyntaxNode) => boolean): boolean {
  return walkSyntax(tree).some(([node]) => predicate(node));
}

/** The sort keys, applied after the user's, that make `select` follow the order of its inputs. */
function listInputOrderKeys(select: SyntaxNode, ctes: string[]): string[] {
  const { from_table: from, cte_map: _, modifiers, ...clauses } = select;
  const isSorted = modifiers!.some(({ type }) => type === 'ORDER_MODIFIER');
  // The elements of one list would tie, and a sort would shuffle them.
  if (!isSorted && containsNode(select.select_list, (node) => node.function_name === 'unnest')) return [];
  const ids = listRowIds(from!, select, ctes);
  if (select.group_expressions!.length > 0 || select.aggregate_handling === 'FORCE_AGGREGATES') {
    if (ids.length > 0) return [ids.length > 1 ? `min([${ids.join(', ')}])` : `min(${ids[0]})`];
  } else if (ids.length > 0) {
    if (from!.type === 'JOIN') return [...ids, 'row_number() OVER ()'];
    const isDistinct = modifiers!.some(({ type }) => type === 'DISTINCT_MODIFIER');
    if (isSorted || isDistinct || containsNode(clauses, (node) => node.class === 'WINDOW' || node.class === 'SUBQUERY'))
      return ids;
  }
  return isSorted ? ['row_number() OVER ()'] : [];
}

/**
 * DuckDB's joins, groups, windows and sorts lose the order of their input. This adds the keys that restore it, and
 * returns the SQL. Only the binder knows where a key is not allowed (beside a lone aggregate, in a recursive CTE), so
 * each change is kept only if the query still binds (`canBind`).
 */
export async function preserveInputOrder(
  statement: SyntaxNode,
  canBind: (sql: string) => Promise<boolean>,
): Promise<string> {
  const nodes = [...walkSyntax(statement)];
  const inExpression = new Set(
    nodes.flatMap(([node]) => (node.class === 'SUBQUERY' ? [...walkSyntax(node)].map(([inner]) => inner) : [])),
  );
  const isOrder = ({ type }: SyntaxNode): boolean => type === 'ORDER_MODIFIER';
  // Inner queries first, so that undoing the change to an outer one keeps theirs.
  const selects = nodes.filter(([node]) => node.type === 'SELECT_NODE' && !inExpression.has(node));
  for (const [select, ctes] of selects.reverse()) {
    const { cte_map: _, ...clauses } = select;
    const originalClauses = parseExact(JSON.stringify(clauses));
    const keys = listInputOrderKeys(select, ctes);
    if (keys.length === 0) continue;
    const [orderModifier] = walkSyntax(await parseSelect(`SELECT 1 ORDER BY ${keys.join(', ')}`)).find(([node]) =>
      isOrder(node),
    )!;
    const orders = [...(select.modifiers!.find(isOrder)?.orders ?? []), ...orderModifier.orders!];
    select.modifiers = [{ ...orderModifier, orders }, ...select.modifiers!.filter((modifier) => !isOrder(modifier))];
    if (!(await canBind(await printSelect(statement)))) Object.assign(select, originalClauses);
  }
  return printSelect(statement);
}
