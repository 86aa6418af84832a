import { isDeepStrictEqual } from 'node:util';
import type { OutputValidator } from '../../agents/output-validator.ts';
import type { Json, Row } from '../../common/json.ts';
import type { ComparedField } from '../../engine/plans/compared-fields.ts';
import { isObject, type ResolvedSchema } from '../../json-schema/resolve.ts';
import type { ClassObservation } from './classes.ts';

/** Classes deeper than this are treated as unlisted, which also ends a recursive schema. */
const MAX_CLASS_DEPTH = 4;

const formatClassName = (path: string, value: Json): string =>
  `${path}=${typeof value === 'string' && value !== 'null' ? value : JSON.stringify(value)}`;

/** Adds the classes that `schema` lists to `names`. Returns whether it allows no other scalar value. */
function collectDeclaredClasses(schema: ResolvedSchema, path: string, names: Set<string>, depth: number = 0): boolean {
  if (depth > MAX_CLASS_DEPTH) return false;
  const results = schema.variants.flatMap((variant) => {
    const values = variant.values ?? [
      ...(variant.types.includes('boolean') ? [true, false] : []),
      ...(variant.types.includes('null') ? [null] : []),
    ];
    for (const value of values) for (const name of listClasses(value, path)) names.add(name);
    if (variant.values) return true;
    return variant.types.flatMap((type) => {
      if (type === 'array')
        return variant.listItems().map((item) => collectDeclaredClasses(item, path, names, depth + 1));
      if (type !== 'object') return type === 'boolean' || type === 'null';
      const isClosed = variant.properties.size > 0 && !variant.additionalProperties;
      const properties = [...variant.properties];
      return [
        isClosed,
        ...properties.map(([key, child]) => collectDeclaredClasses(child, `${path}.${key}`, names, depth + 1)),
      ];
    });
  });
  return results.every(Boolean);
}

/** One name for each scalar in `value`. The elements of an array share its path, so a list of tags has one per tag. */
function listClasses(value: Json, path: string): string[] {
  if (Array.isArray(value)) return value.flatMap((element) => listClasses(element, path));
  if (!isObject(value)) return [formatClassName(path, value)];
  return Object.entries(value).flatMap(([key, child]) => listClasses(child as Json, `${path}.${key}`));
}

export interface OutputComparison {
  /** Whether the fields that are compared for equality are equal. */
  isEqual: boolean;
  classes: ClassObservation[];
  /** Set if the judged fields differ, and so decide the comparison. */
  judgedTexts?: { expected: string; response: string };
}

/** Compares a plan's output with the reference's, on the fields that `optimize` names. */
export class OutputComparator {
  /** The number of classes that an output can have, or Infinity if a compared field has unlisted values. */
  readonly classCount: number;
  readonly #validator: OutputValidator;
  readonly #fields: ComparedField[];
  readonly #equalFields: ComparedField[];
  readonly #declaredClasses = new Set<string>();

  constructor(validator: OutputValidator, fields: ComparedField[]) {
    this.#validator = validator;
    this.#fields = fields;
    this.#equalFields = fields.filter(({ isJudged }) => !isJudged);
    const results = this.#equalFields.map(({ name, schema }) =>
      collectDeclaredClasses(schema, name, this.#declaredClasses),
    );
    this.classCount = results.every(Boolean) ? this.#declaredClasses.size : Infinity;
  }

  #parse(text: string): { equalValues: Json[]; judgedText: string } {
    if (!this.#fields.length) return { equalValues: [], judgedText: text };
    const output = this.#validator.parseValue(text) as Row;
    const getValue = (name: string): Json => (Object.hasOwn(output, name) ? output[name]! : null);
    const judgedEntries = this.#fields.flatMap(({ name, isJudged }) => (isJudged ? [[name, getValue(name)]] : []));
    return {
      equalValues: this.#equalFields.map(({ name }) => getValue(name)),
      judgedText: JSON.stringify(Object.fromEntries(judgedEntries)),
    };
  }

  #listClasses(values: Json[] = []): Set<string> {
    return new Set(values.flatMap((value, index) => listClasses(value, this.#equalFields[index]!.name)));
  }

  /** An undefined text is a failed subtask. It agrees only with another failure. */
  compare(referenceText: string | undefined, planText: string | undefined): OutputComparison {
    if (referenceText === undefined) return { isEqual: planText === undefined, classes: [] };
    const reference = this.#parse(referenceText);
    const plan = planText === undefined ? undefined : this.#parse(planText);
    const planClasses = this.#listClasses(plan?.equalValues);
    const classes = [...this.#listClasses(reference.equalValues)].map((name) => ({
      name,
      isDeclared: this.#declaredClasses.has(name),
      isMatched: planClasses.has(name),
    }));
    const isEqual = isDeepStrictEqual(reference.equalValues, plan?.equalValues);
    if (!isEqual || reference.judgedText === plan!.judgedText) return { isEqual, classes };
    return { isEqual, classes, judgedTexts: { expected: reference.judgedText, response: plan!.judgedText } };
  }
}
