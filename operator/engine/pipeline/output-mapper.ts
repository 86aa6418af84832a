import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import type { Step } from '../../api/v1alpha1/job.ts';
import type { Column } from '../../api/v1alpha1/table.ts';
import type { Json, Row } from '../../common/json.ts';
import { getJsonType, type ResolvedSchema } from '../../json-schema/resolve.ts';
import { decodeVector } from '../../llm/embeddings/vector-text.ts';
import { VECTOR_TYPE } from '../../tables/cells.ts';

const SQL_TYPES: Record<string, string> = {
  string: 'VARCHAR',
  integer: 'BIGINT',
  number: 'DOUBLE',
  boolean: 'BOOLEAN',
};
const BIGINT_LIMIT = 2n ** 63n;

function buildColumn(name: string, { types }: ResolvedSchema): Column {
  return { name, type: (types.length === 1 && SQL_TYPES[types[0]!]) || 'JSON' };
}

function buildColumns(schema: ResolvedSchema): Column[] {
  return [...schema.getProperties()].map(([name, property]) => buildColumn(name, property));
}

function convertCell(value: Json | undefined, { name, type }: Column): Json {
  if (type === 'JSON' || value == null) return value ?? null;
  const valueType = SQL_TYPES[getJsonType(value)];
  const isNumber = typeof value === 'number' || JSON.isRawJSON(value);
  // One branch of a union can leave a property unchecked that another branch declares.
  if (valueType !== type && !(isNumber && type === 'DOUBLE'))
    throw new ApwaError(
      'SchemaViolation',
      `The answer breaks the schema: field "${name}" does not fit a ${type} column.`,
    );
  if (!isNumber) return value;
  const digits = typeof value === 'number' ? String(value) : value.rawJSON;
  const number = Number(digits);
  if (type !== 'BIGINT' || Number.isSafeInteger(number)) return number;
  if (/^-?\d+$/.test(digits) && BigInt(digits.replace('-', '')) < BIGINT_LIMIT) return value;
  throw new ApwaError(
    'NumberTooLarge',
    `The answer's "${name}" is beyond a 64-bit integer. Make it a string in the schema.`,
  );
}

/** Maps a step's model output to columns. */
export class OutputMapper {
  /** The columns that the output adds. */
  readonly columns: Column[];
  readonly #step: Step;
  readonly #template: CompiledTemplate;
  readonly #fields: Column[];
  /** The properties of an exploded element. Without any, the element is one cell. */
  readonly #elementColumns: Column[] = [];
  /** The names of the top-level properties other than the exploded array. */
  readonly #siblingNames: string[] = [];

  constructor(step: Step, template: CompiledTemplate) {
    this.#step = step;
    this.#template = template;
    const schema = template.validator.schema?.resolved;
    const createError = (message: string): Error =>
      new ValidationError('InvalidSteps', `Step "${step.name}": ${message}`);
    const type = template.isEmbedding ? VECTOR_TYPE : 'VARCHAR';
    this.#fields = schema ? buildColumns(schema) : [{ name: step.as ?? step.name, type }];

    if (step.explode) {
      const arraySchema = schema?.getProperties().get(step.explode);
      if (arraySchema?.types.join() !== 'array') {
        throw createError(
          `explode needs "${step.explode}" to be an array property in the output.schema of ${template.sourceLocation}.`,
        );
      }
      const element = arraySchema.getItems();
      // An element without `type` that declares properties is treated as an object. A union with scalars is one cell.
      const isObject = element.variants.every(({ types }) => types.includes('object') || types.join() === 'null');
      if (isObject) this.#elementColumns = buildColumns(element);
      this.#siblingNames = this.#fields.flatMap(({ name }) => (name === step.explode ? [] : name));
      const addedColumns = this.#elementColumns.length ? this.#elementColumns : [buildColumn(step.explode, element)];
      this.#fields = this.#fields.flatMap((field) => (field.name === step.explode ? addedColumns : field));
    }
    if (!this.#fields.length && !step.as) {
      throw createError(
        `the output.schema of ${template.sourceLocation} has no properties. Add some, or keep the whole answer with "as".`,
      );
    }
    const duplicate = this.#fields.find(({ name }, i) => this.#fields.findIndex((field) => field.name === name) < i);
    if (duplicate) throw createError(`"${duplicate.name}" is a field of both the answer and its elements. Rename one.`);
    this.columns = schema && step.as ? [{ name: step.as, type: 'JSON' }] : this.#fields;
  }

  /** Returns one row for the output `text`, or one per element of its exploded array. */
  mapToRows(text: string, passthrough: Row): Row[] {
    const { as, explode } = this.#step;
    const value = this.#template.isEmbedding
      ? Array.from(decodeVector(text))
      : this.#template.validator.parseOutput(text);
    if (!this.#template.validator.schema) return [{ ...passthrough, [this.columns[0]!.name]: value }];

    let outputs = [value as Row];
    if (explode) {
      const { [explode]: elements, ...rest } = value as Row;
      // The schema validates each field at one level only, so an undeclared top-level field must not replace an
      // element's.
      for (const { name } of this.#elementColumns) delete rest[name];
      const nullSiblings = Object.fromEntries(as ? [] : this.#siblingNames.map((name) => [name, null]));
      outputs = ((elements ?? []) as Json[]).map((element) =>
        this.#elementColumns.length
          ? { ...(element as Row), ...nullSiblings, ...rest }
          : { ...rest, [explode]: element },
      );
    }
    return outputs.map((output) => {
      if (as) return { ...passthrough, [as]: output };
      const row = { ...passthrough };
      for (const field of this.#fields) {
        row[field.name] = convertCell(Object.hasOwn(output, field.name) ? output[field.name] : null, field);
      }
      return row;
    });
  }
}
